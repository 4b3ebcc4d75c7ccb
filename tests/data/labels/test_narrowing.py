"""A label goes to the eye, frame and visit that its row means, or the table is questioned."""

import pytest

from octfl.common.errors import InputError
from octfl.data.inventory.folder import take_inventory
from octfl.data.labels.dates import AmbiguousDate, read_dates
from tests.data.makers import VOLUME, inventory_of, labels, save, save_eyes, suggested
from tests.support import dicom, save_pictures

ONE_EYE_EACH = [None, "CNV", "DME", None]


@pytest.fixture
def visits(tmp_path):
    save_eyes(tmp_path, "101_R_20230510", "101_R_20240604", "102_R_20230510", "102_R_20240604")
    return tmp_path


@pytest.mark.parametrize(
    ("header", "right", "left"),
    [
        ("OS/OD", "OD", "OS"),
        ("Side", "right", "left"),
        ("eye", "Right (OD)", "OS - left eye"),
        ("eye", "rechts", "links"),
    ],
)
def test_the_eye_is_known_in_its_usual_spellings(header, right, left, eyes, cache):
    save(eyes / "labels.csv", f"patient,{header},label\n101,{right},CNV\n102,{left},DME\n")
    assert labels(take_inventory(eyes, cache)) == ONE_EYE_EACH


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("Auge", ("R", "L"), {"columns": {"eye": "Auge"}}),
        ("Scanned", ("OD", "OD"), {"columns": {"eye": "Scanned"}}),
        ("Graded eye", ("R", "L"), {"columns": {"eye": "Graded eye"}}),
        ("Site", ("R", "L"), {"columns": {"eye": "Site"}}),
        ("Auge", ("1", "1"), {"ignore_columns": ["Auge"]}),
        ("Treatment side", ("1", "2"), {"ignore_columns": ["Treatment side"]}),
        ("Side", ("1", "2"), {"ignore_columns": ["Side"]}),
        ("Oog", ("rechter", "linker"), {"ignore_columns": ["Oog"]}),
        ("Comment", ("right eye only", ""), {"ignore_columns": ["Comment"]}),
    ],
)
def test_a_column_that_may_narrow_a_row_holds_its_label_back_and_stops_a_run(header, cells, options, eyes, cache):
    save(eyes / "labels.csv", f"patient,{header},label\n101,{cells[0]},CNV\n102,{cells[1]},DME\n")
    inventory = inventory_of(eyes, cache)
    assert (labels(inventory), f"'{header}'" in inventory.problems[0]) == ([None] * 4, True)
    with pytest.raises(InputError, match=f"'{header}'.*--suggest"):
        take_inventory(eyes, cache)
    inventory, found = suggested(eyes, cache)
    assert (found, labels(inventory)[1]) == (options, "CNV")


def test_rows_that_disagree_point_to_the_column_that_would_tell_them_apart(eyes, cache):
    save(eyes / "labels.csv", "patient,Auge,label\n101,R,CNV\n101,L,DME\n")
    assert labels(suggested(eyes, cache)[0]) == ["DME", "CNV", None, None]


def test_columns_that_are_constant_or_about_the_person_or_beside_single_scans_hold_nothing_back(eyes, cache):
    save(eyes / "labels.csv", "patient,Age (years),sex,Notes,Device,label\n101,70,F,seen,A,CNV\n102,64,M,,A,DME\n")
    assert labels(take_inventory(eyes, cache)) == ["CNV", "CNV", "DME", "DME"]
    save(eyes / "labels.csv", "file,Oog,label\n101_R,rechter,CNV\n102_L,linker,DME\n")
    assert labels(take_inventory(eyes, cache)) == ONE_EYE_EACH


@pytest.mark.parametrize("header", ["B-scan", "Graded slice", "bscan_no"])
def test_a_column_of_slice_numbers_is_asked_about(header, tmp_path, cache):
    save(tmp_path / "v", dicom(VOLUME, PatientID="1"))
    save(tmp_path / "labels.csv", f"file,{header},label\nv,2,CNV\n")
    assert f"'{header}' ('2') seems to give the frame" in inventory_of(tmp_path, cache).problems[0]
    assert labels(suggested(tmp_path, cache)[0]) == [None, "CNV", None]


def test_the_date_of_the_clinic_may_narrow_a_row_but_not_that_of_birth_or_grading(visits, cache):
    table = "patient,{},VA right eye,label\n101,2023-05-10,0.3,CNV\n102,2024-06-04,0.1,DME\n"
    for header in ("Date of birth", "Graded on"):
        save(visits / "labels.csv", table.format(header))
        assert labels(take_inventory(visits, cache)) == ["CNV", "CNV", "DME", "DME"]
    save(visits / "labels.csv", table.format("Clinic date"))
    assert labels(suggested(visits, cache)[0]) == ["CNV", None, None, "DME"]


def test_a_row_for_one_eye_does_not_quietly_label_what_may_be_the_other(tmp_path, cache):
    save_pictures(tmp_path, "1/OD/1.png", "1/other/1.png", "2/a/1.png", "2/b/1.png", "3/1.png", "3/2.png")
    save(tmp_path / "labels.csv", "folder,patient,eye,label\n1,1,OD,CNV\n2,2,OS,DME\n3,3,OS,DME\n")
    inventory = inventory_of(tmp_path, cache)
    assert labels(inventory) == ["CNV", None, *["DME"] * 4]
    assert "whose eye is unknown (rows 3)" in inventory.problems[0]


def test_a_row_for_a_folder_says_where_its_date_or_eye_is_not_that_of_the_scans(tmp_path, cache):
    save_pictures(tmp_path, "1/a/1.png", "1/b/1.png", "2_1950-01-02/1.png", "3/right/1.png")
    rows = "1,,2024-03-11,CNV\n2_1950-01-02,,2024-03-12,DME\n3,OS,,DME\n"
    save(tmp_path / "labels.csv", f"folder,eye,visit,label\n{rows}")
    inventory = inventory_of(tmp_path, cache)
    assert labels(inventory) == ["CNV", "CNV", None, None]
    assert "whose visit is unknown (rows 2)" in inventory.problems[0]
    assert "2024-03-12 under 'visit', and 2_1950-01-02/1.png is of 1950-01-02" in inventory.problems[1]


def test_coded_eyes_wait_for_the_option_that_names_them(tmp_path, cache):
    save_pictures(tmp_path, *(f"{patient}/{eye}/1.png" for patient in (101, 102) for eye in ("OD", "OS")))
    save(tmp_path / "labels.csv", "folder,patient,eye,label\n101,101,1,CNV\n102,102,2,DME\n")
    inventory = inventory_of(tmp_path, cache)
    assert labels(inventory) == [None] * 4
    assert "'eye' holds '1', '2'" in inventory.problems[0]
    assert "'eyes: {1: OD, 2: OS}'" in inventory.problems[0]
    settled = inventory_of(tmp_path, cache, eyes={1: "OS", 2: "OD"})
    assert (labels(settled), [scan.patient for scan in settled.scans]) == (ONE_EYE_EACH, ["101", "101", "102", "102"])


@pytest.mark.parametrize(
    ("headers", "columns"),
    [
        ("Diagnosis OD,Diagnosis OS", {}),
        ("dx_re,dx_le", {}),
        ("Right eye grade,Left eye grade", {"label": "Left eye grade"}),
        ("gradeOD,gradeOS", {"label": "grade"}),
    ],
)
def test_each_eye_may_have_a_label_column_of_its_own(headers, columns, eyes, cache):
    save(eyes / "labels.csv", f"patient,{headers}\n101,CNV,NORMAL\n102,,DME\n")
    assert labels(inventory_of(eyes, cache, columns=columns)) == ["NORMAL", "CNV", "DME", None]


def test_one_eyes_label_column_never_labels_the_other_eye_or_one_that_may_be(eyes, cache):
    save_pictures(eyes, "103/1.png")
    save(eyes / "labels.csv", "patient,Diagnosis OD\n101,CNV\n103,DME\n")
    assert labels(inventory_of(eyes, cache)) == [None, "CNV", None, None, None]
    save(eyes / "labels.csv", "folder,Diagnosis OD,Diagnosis OS\n103,DME,\n")
    assert labels(inventory_of(eyes, cache)) == [None] * 5


@pytest.mark.parametrize(
    "days",
    [
        ("2023-05-10", "2024-06-04 09:30:00"),
        ("10 May 2023", "4-Jun-24"),
        ("20230510", "2024/6/4"),
        ("45056", "45447.4"),
    ],
)
def test_a_label_belongs_to_the_visit_of_its_date(days, visits, cache):
    rows = f"101,{days[0]},DRUSEN\n101,{days[1]},CNV\n102,{days[0]},NORMAL\n102,,DME\n"
    save(visits / "labels.csv", f"patient,Visit date,label\n{rows}")
    inventory = take_inventory(visits, cache)
    assert labels(inventory) == ["DRUSEN", "CNV", "NORMAL", None]
    assert inventory.unused_rows.keys() == {5}


def test_the_order_of_day_and_month_comes_from_the_whole_column_or_is_asked_for(visits, cache):
    assert read_dates(["04/06/2024", "13/06/2024"], None)["04/06/2024"] == "2024-06-04"
    assert read_dates(["04/06/2024", "06/13/2024"], None)["04/06/2024"] == "2024-04-06"
    with pytest.raises(AmbiguousDate):
        read_dates(["04/04/2024", "04/06/2024"], None)
    save(visits / "labels.csv", "patient,visit_date,label\n101,06/04/2024,CNV\n102,05/10/2023,DME\n")
    assert "'visit_date'" in inventory_of(visits, cache).problems[0]
    with pytest.raises(InputError, match="row 2: the date '06/04/2024' can be read in two ways"):
        inventory_of(visits, cache, columns={"visit": "visit_date"})
    assert labels(inventory_of(visits, cache, day_first=False)) == ONE_EYE_EACH


def test_a_date_near_a_scans_needs_an_option_and_the_nearest_row_wins(visits, cache):
    save(visits / "labels.csv", "patient,visit,label\n101,2023-05-10,DRUSEN\n101,2024-06-07,CNV\n101,2024-06-02,DME\n")
    assert "up to 3 days from a scan's" in inventory_of(visits, cache).problems[0]
    assert labels(inventory_of(visits, cache, visit_within_days=3)) == ["DRUSEN", "DME", None, None]


def test_a_row_for_one_file_needs_no_date_to_find_it_and_one_for_a_folder_keeps_to_its_visit(tmp_path, cache):
    save_eyes(tmp_path / "a", "101_R_20230510", "101_R_20240604")
    save_eyes(tmp_path / "b", "102_R_19990101")
    save(tmp_path / "labels.csv", "file,visit_date,label\na,2024-06-04,CNV\nb/102_R_19990101.dcm,2024-06-04,DME\n")
    assert labels(take_inventory(tmp_path, cache)) == [None, "CNV", "DME"]


def test_dates_that_the_scans_lack_are_an_error_until_the_column_is_dropped(eyes, cache):
    save(eyes / "labels.csv", "patient,visit_date,label\n101,2024-06-04,CNV\n102,2024-06-05,DME\n")
    with pytest.raises(InputError, match="'visit_date' cannot be matched"):
        take_inventory(eyes, cache)
    assert labels(suggested(eyes, cache)[0]) == ["CNV", "CNV", "DME", "DME"]
