"""Columns and ids are tested against the data, and `--suggest` offers nothing that the data contradicts."""

import pytest
import yaml

import octfl
from octfl.common.errors import InputError
from octfl.data.options import reading_for
from tests.data.makers import inventory_of, labels, save, save_eyes, suggested
from tests.support import save_pictures


def patients(inventory):
    return [scan.patient for scan in inventory.scans]


def guesses(folder):
    return yaml.safe_load(octfl.suggest_reading(folder)).keys() - {"format"}


def save_table(folder, header, rows):
    """A table whose first cells are files, and those files."""
    save_pictures(folder, *(row.partition(",")[0] for row in rows))
    save(folder / "labels.csv", "\n".join([header, *rows]))


@pytest.mark.parametrize(
    ("folders", "ids", "level"),
    [(("CNV", "DME"), (1, 2), 1), (("all/CNV", "all/DME"), ("P101", "P102"), 2), (("Leeds", "York"), ("01", "02"), 1)],
)
def test_a_tables_ids_that_restart_in_each_folder_are_asked_about(folders, ids, level, tmp_path, cache):
    rows = [f"{folder}/{n}{folder[-1]}.png,{n},NORMAL" for folder in folders for n in ids]
    save_table(tmp_path, "file,patient,label", rows)
    assert f"ids {ids[0]} to {ids[1]} recur" in inventory_of(tmp_path, cache).problems[0]
    assert inventory_of(tmp_path, cache, id_level=0).problems == []
    inventory, options = suggested(tmp_path, cache)
    assert (options, inventory.problems) == ({"id_level": level}, [])
    assert len(set(patients(inventory))) == 4
    assert inventory.scans[0].other_ids == (str(ids[0]),)


@pytest.mark.parametrize(("folders", "ids"), [(("CNV", "DME"), (40417, 81203)), (("visit1", "visit2"), (1, 2))])
def test_hospital_numbers_in_two_classes_and_a_cohort_at_two_visits_raise_no_doubt(folders, ids, tmp_path, cache):
    rows = [f"{folder}/{n}{folder[-1]}.png,{n},NORMAL" for folder in folders for n in ids]
    save_table(tmp_path, "file,patient,label", rows)
    assert inventory_of(tmp_path, cache).problems == []


def test_patient_folders_that_restart_are_not_suggested_as_the_same_patients(tmp_path, cache):
    save_pictures(tmp_path, "CNV/1/a.png", "CNV/2/a.png", "DME/1/a.png", "DME/2/a.png")
    assert patients(suggested(tmp_path, cache)[0]) == ["CNV-1", "CNV-2", "DME-1", "DME-2"]


@pytest.mark.parametrize("groups", [("CNV", "DRUSEN"), ("Wet", "Dry")])
@pytest.mark.parametrize("cell", ["{}/1/a.png", "D:\\old\\{}\\1\\a", "{}/1"])
def test_paths_under_another_header_are_the_files_and_class_folders_are_no_patients(groups, cell, tmp_path, cache):
    save_pictures(tmp_path, *(f"{group}/1/a.png" for group in groups))
    rows = [f"{patient},{group},NORMAL,{cell.format(group)}" for patient, group in enumerate(groups, 7)]
    save(tmp_path / "labels.csv", "\n".join(["Patient ID,Class,Label,Where", *rows]))
    with pytest.raises(InputError, match="'Where' seems to give the file"):
        inventory_of(tmp_path, cache)
    inventory, options = suggested(tmp_path, cache)
    assert (options, sorted(patients(inventory))) == ({"columns": {"file": "Where"}}, ["7", "8"])


def test_patients_that_are_classes_are_a_problem(tmp_path, cache):
    save_pictures(tmp_path, "CNV/a.png", "DME/a.png")
    assert "names of classes: CNV, DME" in inventory_of(tmp_path, cache, path_pattern="{patient}/*").problems[0]


@pytest.mark.parametrize("table", ["TRAIN,101_L.dcm,0\nTEST,101_R.dcm,1\n", "101;CNV\n102;DME\n", "101_L,CNV\n"])
def test_a_row_of_data_is_never_taken_for_the_header(table, eyes, cache):
    save(eyes / "labels.csv", table)
    with pytest.raises(InputError, match="has no header row: row 1 already names '101"):
        inventory_of(eyes, cache)
    assert not guesses(eyes)


@pytest.mark.parametrize("first", ["lost.dcm,CNV\n101_R.dcm", "99_R,CNV\n101_R", "99,CNV\n101"])
def test_nor_is_one_whose_own_scan_is_missing(first, eyes, cache):
    save(eyes / "labels.csv", f"{first},DME\n")
    with pytest.raises(InputError, match="has no header row: row 1 already names"):
        inventory_of(eyes, cache)
    assert not guesses(eyes)


@pytest.mark.parametrize("table", ["", "file,label", "Study\n\npatient;label\n;\n\n", "record_id,dx___1,dx___2\n"])
def test_an_empty_table_is_called_empty(table, eyes, cache):
    save(eyes / "labels.csv", table)
    with pytest.raises(InputError, match=r"labels\.csv is empty"):
        inventory_of(eyes, cache)


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("x", ""), ("TRUE", "FALSE")])
def test_one_column_for_each_class_is_read_as_one_label(yes, no, eyes, cache):
    table = f"file,female,CNV,DME,Other\n101_L,{yes},{yes},{no},{no}\n101_R,{yes},{no},{yes},{no}\n"
    save(eyes / "labels.csv", f"{table}102_L,{no},{no},{no},{yes}\n102_R,{no},{no},{no},{no}\n")
    with pytest.raises(InputError, match="one column for each class: CNV, DME, Other"):
        inventory_of(eyes, cache)
    assert labels(inventory_of(eyes, cache, columns={"label": "CNV + DME + Other"})) == ["CNV", "DME", "Other", None]
    assert suggested(eyes, cache)[1]["columns"] == {"label": "CNV + DME + Other"}


def test_a_class_column_takes_the_options_spelling_and_only_a_tick_for_a_label(eyes, cache):
    columns = {"label": "CNV\u00a0+\u00a0DME"}
    save(eyes / "labels.csv", "file,cnv,dme\n101_L,1,0\n")
    assert labels(inventory_of(eyes, cache, columns=columns))[0] == "CNV"
    save(eyes / "labels.csv", "file,cnv,dme\n101_L,unsure,0\n")
    with pytest.raises(InputError, match=r"row 2: 'CNV\?' is not a class"):
        inventory_of(eyes, cache, columns=columns)


def test_columns_that_tick_several_classes_at_once_are_not_suggested(eyes, cache):
    save(eyes / "labels.csv", "file,CNV,DME\n101_L,1,1\n101_R,0,1\n")
    with pytest.raises(InputError, match="Some rows tick several"):
        inventory_of(eyes, cache)
    assert not guesses(eyes)


def test_unknown_words_for_the_eyes_are_asked_about_and_not_guessed(tmp_path, cache):
    save_table(tmp_path, "file,patient,eye,label", ["a.png,1,prawe,CNV", "b.png,2,lewe,DME", "c.png,3,n/a,DME"])
    (problem,) = inventory_of(tmp_path, cache).problems
    assert "holds 'lewe', 'prawe', which" in problem
    assert not guesses(tmp_path)


@pytest.mark.parametrize(("right", "left"), [("prawe", "lewe"), ("2", "1")])
@pytest.mark.parametrize(
    "table", ["patient,eye,label\n101,{},CNV\n102,{},DME", "file,eye,label\n101_R,{},A\n102_L,{},B"]
)
def test_the_scans_decide_which_code_is_which_eye(right, left, table, tmp_path, cache):
    save_eyes(tmp_path, "101_R", "102_L")
    save(tmp_path / "labels.csv", table.format(right, left))
    assert suggested(tmp_path, cache)[1]["eyes"] == {right: "OD", left: "OS"}


@pytest.mark.parametrize(("last_row", "can_drop_eyes"), [("", True), ("101,OS,NORMAL", False)])
def test_an_eye_that_only_the_table_has_is_dropped_only_if_each_patient_has_one(
    last_row, can_drop_eyes, tmp_path, cache
):
    save_pictures(tmp_path, "101/a.png", "102/a.png")
    save(tmp_path / "labels.csv", f"patient,eye,label\n101,OD,CNV\n102,OS,DME\n{last_row}")
    with pytest.raises(InputError, match="The scans' eye is unknown") as refusal:
        inventory_of(tmp_path, cache)
    assert ("{eye: null}" in str(refusal.value)) == can_drop_eyes
    assert bool(guesses(tmp_path)) == can_drop_eyes


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("dx", ["CNV", "NASK", "NI"]),
        ("dx", ["CNV", "Not asked (NASK)", "Masked (MSK)"]),
        ("dx___cnv,dx___nask,dx___inv", ["1,0,0", "0,1,0", "0,0,1"]),
    ],
)
def test_redcaps_missing_data_codes_are_no_label_eye_or_date(header, cells, tmp_path, cache):
    save_eyes(tmp_path, "101_R", "102_R", "103_R")
    rows = [f"{patient},MSK,{cell}" for patient, cell in enumerate(cells, 101)]
    save(tmp_path / "labels.csv", "\n".join([f"record_id,eye,{header}", *rows]))
    inventory = inventory_of(tmp_path, cache)
    assert [label and label.upper() for label in labels(inventory)] == ["CNV", None, None]
    assert any("missing-data codes" in problem for problem in inventory.problems)


def test_a_projects_own_missing_code_is_known_by_the_dictionary_and_a_choice_is_never_one(eyes, cache):
    dictionary = (
        'field_name,field_type,field_label,select_choices_or_calculations\nno,text,No,\ndx,radio,Dx,"OTH, Other"'
    )
    save(eyes / "S_DataDictionary.csv", dictionary)
    save(eyes / "labels.csv", "no,dx\n101,OTH\n102,-77\n")
    assert labels(inventory_of(eyes, cache)) == ["Other", "Other", None, None]
    assert labels(inventory_of(eyes, cache, spellings={"-77": "Late"}))[2] == "Late"


@pytest.mark.parametrize("keys", ["record_id,redcap_event_name", "study_no,redcap_repeat_instance", "Record ID,age"])
def test_the_record_is_the_patient_beside_a_file_column(keys, tmp_path, cache):
    save_pictures(tmp_path, "a.png", "b.png", "c.png")
    save(tmp_path / "labels.csv", f"{keys},file,dx\n1,1,a.png,CNV\n1,2,b.png,CNV\n2,1,c.png,DME\n")
    assert patients(inventory_of(tmp_path, cache)) == ["1", "1", "2"]


def test_records_that_divide_a_patients_scans_are_no_patients_and_a_replaced_id_is_remembered(eyes, cache):
    table = "record_id,file,dx\n{},101_L,CNV\n{},101_R,CNV\n{},102_L,DME\n{},102_R,DME\n"
    save(eyes / "labels.csv", table.format(1, 2, 3, 4))
    assert patients(inventory_of(eyes, cache)) == ["101", "101", "102", "102"]
    save(eyes / "labels.csv", table.format(1, 1, 2, 2))
    found = [(scan.patient, scan.other_ids) for scan in inventory_of(eyes, cache).scans]
    assert found == [("1", ("101",))] * 2 + [("2", ("102",))] * 2


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u3000", " \u200b", "\u00a0 "])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_options_may_hold_any_kind_of_space_and_a_name_keeps_its_own(space, encoding, tmp_path):
    text = "class_level:~1~# one\nclasses:~[CNV,~DME]~\ncolumns:\n~~label:~Dx\nskip_files:\n-~at\u202fnoon.png\n"
    save(tmp_path / "reading.yaml", text.replace("~", space).encode(encoding))
    assert reading_for(tmp_path, None).stored() == {
        "class_level": 1,
        "classes": ["CNV", "DME"],
        "columns": {"label": "Dx"},
        "skip_files": ["at\u202fnoon.png"],
    }
