import time

import numpy as np
import pytest

from octfl.common.errors import InputError
from tests.data.makers import VOLUME, inventory_of, labels, save, save_eyes
from tests.support import dicom, picture, save_pictures


@pytest.fixture
def read(tmp_path, cache):
    def inventory(table, **options):
        save(tmp_path / "labels.csv", table)
        return inventory_of(tmp_path, cache, **options)

    return inventory


def test_labels_come_from_folders_never_from_names_and_a_date_is_no_patient(tmp_path, cache):
    save_pictures(tmp_path, "DME/CNV-12-10.png", "DME/CNV-12-2.png", "CNV/scan-2024-03-17.png")
    assert [(scan.file, scan.label, scan.patient) for scan in inventory_of(tmp_path, cache).scans] == [
        ("CNV/scan-2024-03-17.png", "CNV", None),
        ("DME/CNV-12-2.png", "DME", "12"),
        ("DME/CNV-12-10.png", "DME", "12"),
    ]


def test_a_table_outranks_folders_and_its_paths_may_be_loose(tmp_path, read):
    save_pictures(tmp_path, *(f"A/{i}.png" for i in range(1, 7)))
    inventory = read(
        "file,label,patient\nA/1.png,CNV,p\nC:\\scans\\a\\2.PNG,cnv. ,p\n3,healthy,q\n"
        "A/4.png,CNV,\nA/4.png,DME,\ngone.png,CNV,\nA/6.png,,q\nA/1.png,CNV,\n",
        spellings={"Healthy": "NORMAL"},
    )

    assert labels(inventory) == ["CNV", "CNV", "NORMAL", None, None, None]
    problems = " ".join(inventory.problems)
    assert all(text in problems for text in ("matched no scan (rows 7)", "(rows 5 and 6)", "no label: A/5.png."))
    assert sorted(inventory.unused_rows) == [5, 6, 7]


def test_an_exact_name_wins_and_a_loose_one_that_fits_two_files_is_an_error(tmp_path, read):
    save_pictures(tmp_path, "A/x.png", "A/X.png")
    assert labels(read("file,label\nA\\x.png,CNV\nA/X.png,DME\n")) == ["DME", "CNV"]
    with pytest.raises(InputError, match=r"row 2: the name fits several .*\(A/X.png, A/x.png\)"):
        read("file,label\nx,CNV\n")


def test_the_narrowest_row_wins_and_inherited_labels_are_recorded(tmp_path, read):
    save(tmp_path / "1", dicom(VOLUME, PatientID="007", ImageLaterality="R", SOPInstanceUID="1.2.3"))
    for name, (patient, eye) in enumerate([("007", "R"), ("007", "L"), ("7", "R")], 2):
        save(tmp_path / str(name), dicom(picture(name), PatientID=patient, ImageLaterality=eye))
    save_pictures(tmp_path, "visit/a/1.png")

    inventory = read(
        "file,frame,patient,eye,label\n,,007,OU,A\n,,007,OD,B\n1.2.3,,,,C\n1,2,,,D\n1,3,,,\n,,7,,E\nVisit\\,,8,,F\n"
    )

    assert [(scan.label, scan.inherited, scan.row) for scan in inventory.scans] == [
        ("C", "volume", 4),
        ("D", None, 5),
        (None, None, None),
        ("B", "eye", 3),
        ("A", "patient", 2),
        ("E", "patient", 7),
        ("F", "folder", 8),
    ]
    assert inventory.problems == []
    assert "2 scans inherited the label of a whole patient." in inventory.notes


def test_pictures_get_a_patients_row_through_their_folder_or_a_pattern(tmp_path, read):
    save_pictures(tmp_path, "P1/cube_OD/1.png", "P1/cube_OS/1.png", "old/P2_left/1.png")
    table = "Patient ID,Eye,Diagnosis\nP1,R,CNV\nP1,left,NORMAL\nP2,OS,DME\n"

    plain, patterned = read(table), read(table, path_pattern="old/{patient}_{eye}/*")

    assert labels(plain) == ["CNV", "NORMAL", None]
    assert "'path_pattern'" in plain.problems[0]
    assert labels(patterned) == ["CNV", "NORMAL", "DME"]
    assert "does not fit 2 files" in patterned.problems[0]


def test_a_row_for_the_other_eye_a_missing_frame_or_a_stripped_id_labels_nothing(tmp_path, read):
    for name in "abc":
        save(tmp_path / name, dicom(np.stack([picture(ord(name))] * 2), PatientID=f"00{name}", ImageLaterality="R"))
    inventory = read("file,frame,patient,eye,label\na,,,OS,CNV\nb,1,,,CNV\nb,3,,,CNV\n,,c,,CNV\n")
    assert labels(inventory) == [None, None, "CNV", None, None, None]
    assert "(rows 2, 4, 5)" in inventory.problems[0]
    assert "leading zeros" in inventory.problems[0]


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("?", {}, r"row 4: '\?' is not a class"),
        ("CNV?", {}, r"row 4: 'CNV\?' is not a class"),
        ("CNV/DME", {}, "row 4: 'CNV/DME' is not a class"),
        ("CNV+DME", {}, r"row 4: 'CNV\+DME' is not a class"),
        ("ERM & DME", {}, "row 4: 'ERM & DME' is not a class"),
        ("cnv and drusen", {}, "row 4: 'cnv and drusen' is not a class"),
        ("no fluid seen " * 9 + "today", {}, "row 4: 'no fluid seen .{40,50}' is a note and no class"),
        ("#N/A", {}, "row 4: '#N/A' is not a class"),
        ("DRUSSEN", {"classes": ["CNV", "DRUSEN"]}, "row 4: the label 'DRUSSEN' .* Did you mean 'DRUSEN'"),
    ],
)
def test_what_is_no_class_is_an_error_with_its_row_unless_it_is_mapped(cell, options, message, tmp_path, read):
    save_pictures(tmp_path, "1.png", "2.png", "3.png")
    table = f"file,label\n1.png,CNV\n2.png,cnv \n3.png,{cell}\n"
    with pytest.raises(InputError, match=message):
        read(table, **options)
    assert labels(read(table, spellings={cell: None}, **options)) == ["CNV", "CNV"]
    assert labels(read(table, spellings={cell: "unlabelled"}, **options)) == ["CNV", "CNV", None]


def test_the_list_of_classes_decides_their_spelling(tmp_path, cache, read):
    save_pictures(tmp_path, "cnv/1.png", "Healthy/2.png")
    options = {"classes": ["CNV", "NORMAL"], "spellings": {"healthy": "normal"}}
    assert labels(inventory_of(tmp_path, cache, **options)) == ["NORMAL", "CNV"]
    with pytest.raises(InputError, match=r"Healthy/2\.png: the label 'Healthy' is not under 'classes'"):
        inventory_of(tmp_path, cache, classes=["CNV", "NORMAL"])
    assert labels(read("file,label\n1,cnv\n2,HEALTHY\n", **options)) == ["NORMAL", "CNV"]


def test_a_likely_typo_and_a_rounded_id_are_reported_by_row(tmp_path, read):
    cells = ["DRUSEN"] * 3 + ["DRUSSEN"] + ["grade 1"] * 3 + ["grade 2"]
    save_pictures(tmp_path, *(f"{i}.png" for i in range(8)))
    rows = [f"{i}.png,{cell},{i or '1.23E+11'}" for i, cell in enumerate(cells)]
    rounded, slip = read("\n".join(["file,label,patient", *rows])).problems
    assert "rounded the patient ids in rows 2 " in rounded
    assert slip.startswith("'DRUSSEN' (rows 5)")


def test_a_table_that_is_not_in_use_is_pointed_out(tmp_path, cache):
    save_pictures(tmp_path, "scans/a-1-1.png")
    save(tmp_path / "Grading March.csv", "file,label\na-1-1.png,CNV\n")
    assert "not taken from Grading March.csv" in inventory_of(tmp_path, cache).problems[0]
    inventory = inventory_of(tmp_path, cache, labels=tmp_path / "Grading March.csv")
    assert (labels(inventory), inventory.left_out, inventory.problems) == (["CNV"], [], [])


def test_folders_of_patients_are_not_quietly_taken_for_classes(tmp_path, cache):
    save_pictures(tmp_path, *(f"{chr(65 + i)}x/a-{i}-1.png" for i in range(16)))
    assert inventory_of(tmp_path, cache).problems[0].startswith("Each of 16 folders counts as a class")


def test_words_join_two_diagnoses_only_if_each_is_a_class_of_its_own(tmp_path, read):
    save_pictures(tmp_path, "1.png", "2.png", "3.png")
    assert labels(read('file,label\n1.png,AMD\n2.png,DME+\n3.png,"AMD, wet"\n')) == ["AMD", "DME+", "AMD, wet"]
    with pytest.raises(InputError, match="row 4: 'AMD, DME' is not a class"):
        read('file,label\n1.png,AMD\n2.png,DME\n3.png,"AMD, DME"\n')
    with pytest.raises(InputError, match="row 2: 'ERM, RVO' is not a class"):
        read('file,label\n1.png,"ERM, RVO"\n')


@pytest.mark.parametrize(
    "mark",
    [
        "nan",
        "NULL",
        "N/A",
        "<NA>",
        "Ungradable",
        "not graded",
        "-99",
        "(blank)",
        "Can't be graded",
        "indeterminate",
        "Low image quality",
        "ungradable - blink",
    ],
)
def test_a_mark_for_a_missing_value_is_no_class_unless_it_is_listed(mark, tmp_path, read):
    save_pictures(tmp_path, "a-1-1.png", "a-2-1.png")
    table = f"file,label\na-1-1.png,CNV\na-2-1.png,{mark}\n"
    plain, settled = read(table), read(table, spellings={mark: "unlabelled"})
    assert labels(plain) == labels(settled) == ["CNV", None]
    assert (f"no label: '{mark}'" in plain.problems[0], settled.problems) == (True, [])
    assert labels(read(table, classes=["CNV", mark])) == ["CNV", mark]


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        ("Mild,None", "may mark a missing value"),
        ("0,1,-1", "may mark a missing value"),
        ("CNV,possible DME", "a doubt"),
        ("CNV,no fluid today but review in six months", "be a note"),
        ("CNV,CNV,DME,DME,eyelid", "name no known finding: 'eyelid'"),
        ("CNV,to grade,to grade", "may mark a missing value"),
        ("CNV,DME with ERM", "join diagnoses"),
        ("AMD,no,no AMD", None),
        ("1,2,01", "'01' (rows 4) counts as a class of its own, but may be a slip for '1'"),
        ("CNV,CNV,DME,DME,Stargardt disease,Other,no DR,Inactive CNV", None),
        ("CNV,DME,Wet,Wet,Intermediate,Intermediate", None),
    ],
)
def test_a_label_that_may_be_no_class_stays_one_and_is_questioned_until_it_is_listed(cells, said, tmp_path, read):
    cells = cells.split(",")
    save_pictures(tmp_path, *(f"a-{n}-1.png" for n in range(len(cells))))
    table = "file,label\n" + "".join(f"a-{n}-1.png,{cell}\n" for n, cell in enumerate(cells))
    inventory = read(table)
    assert labels(inventory) == cells
    assert [said in problem for problem in inventory.problems] == [True] * bool(said)
    assert read(table, classes=sorted(set(cells))).problems == []


def test_numbers_that_a_data_frame_wrote_as_floats_are_the_same_classes_patients_and_folders(tmp_path, read):
    save_eyes(tmp_path, "101_R", "102_R", "103_R", "104_R")
    save_pictures(tmp_path, "105/1.png")
    inventory = read(
        "patient,folder,label\n101.0,,1\n102.0,,1.0\n103,,0.000000000000000000e+00\n104,,0\n105.0,105.0,1\n"
    )
    assert [(s.patient, s.label) for s in inventory.scans] == list(zip(map(str, range(101, 106)), "11001", strict=True))


def test_a_missing_patient_joins_no_scans(tmp_path, read):
    save_pictures(tmp_path, "1.png", "2.png", "3.png")
    inventory = read("file,patient,label\n1.png,nan,CNV\n2.png,NULL,CNV\n3.png,#N/A,CNV\n")
    assert [scan.patient for scan in inventory.scans] == [None] * 3


def test_a_row_for_one_frame_gives_the_patient_of_its_whole_volume(tmp_path, read):
    for name, patient in (("a", ""), ("b", "x")):
        save(tmp_path / name, dicom(VOLUME // ord(name), PatientID=patient))
    inventory = read("file,frame,patient,label\na,2,101,CNV\nb,2,102,DME\n")
    assert [scan.patient for scan in inventory.scans] == ["101"] * 3 + ["102"] * 3
    assert labels(inventory) == [None, "CNV", None, None, "DME", None]


def test_a_table_that_finds_no_scan_shows_a_name_from_each_side(tmp_path, read):
    save_pictures(tmp_path, "scans/img-7-1.png")
    with pytest.raises(InputError, match=r"Row 2 has '101\.jpg', and the folder has 'scans/img-7-1\.png'"):
        read("file,label\n101.jpg,CNV\n")
    with pytest.raises(InputError, match=r"Row 2 has the patient 'P7', and scans/img-7-1\.png has '7'"):
        read("patient,label\nP7,CNV\n")


def test_a_table_of_patients_alone_leaves_the_labels_to_the_folders(tmp_path, read):
    save_pictures(tmp_path, "CNV/1.png", "2.png")
    inventory = read("file,patient\nCNV/1.png,7\n2.png,8\n")
    assert [(scan.patient, scan.label) for scan in inventory.scans] == [("8", None), ("7", "CNV")]


def test_repeated_rows_cost_no_more_for_many_scans_than_for_one(tmp_path, cache):
    def seconds(frames):
        folder = tmp_path / str(frames)
        save(folder / "v", dicom(np.stack([picture(i, (4, 4)) for i in range(frames)]), PatientID="1"))
        save(folder / "labels.csv", "file,patient,label\n" + "v,1,CNV\n,1,CNV\n,1,DME\n" * 2000)
        inventory_of(folder, cache)
        start = time.process_time()
        assert labels(inventory_of(folder, cache)) == ["CNV"] * frames
        return time.process_time() - start

    assert seconds(400) < 3 * seconds(2)
