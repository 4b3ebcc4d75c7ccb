import pytest

from octfl.common.errors import InputError
from octfl.data.inventory.folder import take_inventory
from tests.data.makers import inventory_of, labels, save, save_eyes, suggested

DICTIONARY = """\
"Variable / Field Name","Form Name","Field Type","Field Label","Choices, Calculations, OR Slider Labels"
study_no,enrolment,text,Study number,
age,enrolment,calc,Age,"datediff([dob], [enrolled], 'y')"
seen_on,visit,text,Visit date,
which,grading,radio,Eye,"1, Left | 2, Right"
finding,grading,{kind},Diagnosis,"1, CNV | 2, <b>DME</b> | 3, Drusen, soft | 9, Ungradable"
"""
FORMS = "redcap_event_name,redcap_repeat_instrument,redcap_repeat_instance"


@pytest.mark.parametrize(
    ("kind", "header", "cells"),
    [
        ("dropdown", "finding", ["", "3", "1", "2"]),
        ("checkbox", "finding___1,finding___2,finding___3", [",,", "0,0,1", "1,0,0", "0,1,0"]),
    ],
)
def test_a_raw_export_loads_with_its_dictionary_and_no_option(kind, header, cells, tmp_path, cache):
    save_eyes(tmp_path, *(f"101_{eye}_{day}" for eye in "LR" for day in (20230510, 20240514)))
    save(tmp_path / "Study_DataDictionary_2024-06-01.csv", DICTIONARY.format(kind=kind))
    rows = [
        f"study_no,{FORMS},age,seen_on,which,{header},grading_complete",
        f"101,baseline_arm_1,,,71,2023-05-10,,{cells[0]},",
        f"101,baseline_arm_1,grading,1,,,2,{cells[1]},2",
        f"101,year_1_arm_1,,,,2024-05-14,,{cells[0]},",
        f"101,year_1_arm_1,grading,1,,,2,{cells[2]},2",
        f"101,year_1_arm_1,grading,2,,,1,{cells[3]},0",
    ]
    save(tmp_path / "labels.csv", "\n".join(rows))

    inventory = take_inventory(tmp_path, cache)

    assert labels(inventory) == [None, "DME", "Drusen, soft", "CNV"]
    assert inventory.left_out == []
    assert [problem[:17] for problem in inventory.problems] == ["1 scan had no row", "Every scan has th"]


def test_an_export_with_labels_for_headers_and_choices(eyes, cache):
    header = "Record ID,Repeat Instrument,Repeat Instance,MRN,Diagnosis (choice=CNV),Diagnosis (choice=DME),Complete?"
    rows = "1,,,101,,,\n1,Grading,1,,Checked,Unchecked,Complete\n2,,,102,,,\n2,Grading,1,,Unchecked,Checked,Unverified"
    save(eyes / "labels.csv", f"{header}\n{rows}")
    inventory = take_inventory(eyes, cache)
    assert (labels(inventory), inventory.problems) == (["CNV", "CNV", "DME", "DME"], [])


def test_checkboxes_without_a_dictionary_give_their_codes_and_two_ticks_are_an_error(eyes, cache):
    save(eyes / "labels.csv", table := "record_id,dx___1,dx___2,dx___3\n101,1,0,0\n102,0,0,1\n")
    inventory = take_inventory(eyes, cache)
    assert (labels(inventory), "are REDCap's codes" in inventory.problems[0]) == (["1", "1", "3", "3"], True)
    save(eyes / "labels.csv", table.replace("1,0,0", "1,1,0"))
    with pytest.raises(InputError, match=r"row 2: '1 \+ 2' is not a class"):
        take_inventory(eyes, cache)
    save(eyes / "labels.csv", table.replace("dx", "oct"))
    with pytest.raises(InputError, match="oct___1, oct___2, oct___3 are one field, 'oct'"):
        take_inventory(eyes, cache)


def test_the_sites_own_reading_of_a_code_outranks_the_dictionary(eyes, cache):
    save(eyes / "fields.csv", DICTIONARY.format(kind="radio"))
    save(eyes / "labels.csv", "study_no,which,finding\n101,1,1\n102,2,2\n")
    inventory = inventory_of(eyes, cache, dictionary=eyes / "fields.csv", spellings={1: "AMD"}, eyes={1: "OD"})
    assert labels(inventory) == [None, "AMD", None, "DME"]
    with pytest.raises(InputError, match=r"data dictionary .*labels\.csv: it lacks the columns"):
        inventory_of(eyes, cache, dictionary=eyes / "labels.csv")


def test_the_records_id_need_not_be_the_first_column(tmp_path, cache):
    save_eyes(tmp_path, "101_R_20230510", "101_R_20240514")
    save(tmp_path / "labels.csv", f"dx,visit_date,{FORMS},record_id\n,2024-05-14,y1,,,101\nCNV,,y1,grading,1,101\n")
    assert labels(take_inventory(tmp_path, cache)) == [None, "CNV"]


def test_an_event_without_a_date_does_not_label_every_visit(tmp_path, cache):
    save_eyes(tmp_path, "101_R_20230510", "101_R_20240514")
    save(tmp_path / "labels.csv", f"record_id,{FORMS},diagnosis\n101,baseline_arm_1,,,CNV\n")
    with pytest.raises(InputError, match="'redcap_event_name'"):
        take_inventory(tmp_path, cache)


def test_an_export_that_needs_its_dictionary_is_suggested_as_the_table(eyes, cache):
    save(eyes / "S_DataDictionary_2024.csv", DICTIONARY.format(kind="radio"))
    save(eyes / "S_DATA_2024.csv", "patient,eye,dx\n101,1,CNV\n")
    assert suggested(eyes, cache)[1]["labels"] == "S_DATA_2024.csv"


def test_suggestions_follow_one_another_until_an_export_under_its_own_name_loads(eyes, cache, cli):
    rows = "1,101,1,CNV,7.1\n2,102,2,DME,6.4\n3,102,1,nan,5.0\n"
    save(eyes / "Study_DATA_2024-06-01_0900.csv", f"record_id,hospital_no,eye,oct_grade,lab\n{rows}")
    save(eyes / "old.zip", b"PK\3\4")
    printed = cli("data", "check", eyes, "--suggest").out

    inventory, options = suggested(eyes, cache)

    assert options == {
        "labels": "Study_DATA_2024-06-01_0900.csv",
        "columns": {"patient": "hospital_no", "label": "oct_grade"},
        "eyes": {"1": "OD", "2": "OS"},
        "skip_files": ["old.zip"],
        "spellings": {"nan": "unlabelled"},
    }
    assert labels(inventory) == [None, "CNV", "DME", None]
    assert printed == (eyes / "reading.yaml").read_text()
    assert "# No option settles this: 1 scan had no row" in printed
