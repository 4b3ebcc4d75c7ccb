import shutil

import numpy as np
import pytest

import octfl
from octfl.common.errors import InputError
from octfl.data.cases import patient_groups
from octfl.data.readers import original_frame
from tests.data.makers import inventory_of, octmnist, save
from tests.support import save_pictures


@pytest.mark.parametrize("wrapper", ["", "OCT2017/", "oct2017/OCT2017 /"])
def test_kermany_with_patients_and_copies_on_both_sides_of_its_split(wrapper, tmp_path, cache):
    names = ["train/CNV/CNV-1-1", "train/DME/DME-2-1", "test/DME/DME-1-2", "val/CNV/CNV-3-1"]
    save_pictures(tmp_path, *(f"{wrapper}{name}.jpeg" for name in names))
    shutil.copy(tmp_path / f"{wrapper}train/DME/DME-2-1.jpeg", tmp_path / f"{wrapper}test/DME/DME-4-1.jpeg")

    report = octfl.check_data(tmp_path)

    assert (report.classes, report.patients) == ({"CNV": 2, "DME": 3}, 4)
    assert [problem.partition(",")[0].partition(":")[0] for problem in report.problems] == [
        "Found 1 scan with copies",
        "Found 1 scan in both the training and the test or validation set",
        "Found 1 patient in both the training and the test or validation set",
    ]
    assert patient_groups(inventory_of(tmp_path, cache).scans).max() + 1 == 3


def test_a_subset_below_a_class_is_no_wrapper(tmp_path):
    save_pictures(tmp_path, "CNV/train/p1/1.png", "DME/train/p2/1.png")
    assert octfl.check_data(tmp_path).classes == {"CNV": 1, "DME": 1}


@pytest.mark.parametrize("given", ["", "OCTDL"])
def test_octdl_joins_its_table_by_name_and_maps_classes_only_when_told(given, tmp_path, cache):
    save_pictures(tmp_path, "OCTDL/AMD/amd_1_1.jpg", "OCTDL/NO/no_2_1.jpg", "OCTDL/RAO/rao_3_1.jpg")
    header = "file_name,disease,subcategory,condition,patient_id,eye,sex,year,image_width,image_hight\n"
    rows = "rao_3_1,RAO,-,ME,3,0,0,0,9,9\nno_2_1.jpg,NO,-,NO,2,OS,F,1960,9,9\namd_1_1,AMD,late,MNV,1,OD,M,1950,9,9\n"
    save(tmp_path / "OCTDL_labels.csv", header + rows)

    scans = inventory_of(tmp_path / given, cache).scans
    save(tmp_path / given / "reading.yaml", "spellings: {NO: NORMAL, RAO: null}")

    assert [(s.label, s.patient, s.eye) for s in scans] == [("AMD", "1", "R"), ("NO", "2", "L"), ("RAO", "3", None)]
    assert octfl.check_data(tmp_path / given).classes == {"AMD": 1, "NORMAL": 1}


def test_octdl_without_its_table_has_class_folders(tmp_path):
    save_pictures(tmp_path, "OCTDL/AMD/amd_1_1.jpg", "OCTDL/NO/no_2_1.jpg")
    assert octfl.check_data(tmp_path).classes == {"AMD": 1, "NO": 1}


def test_octid_is_split_by_image_with_a_warning(tmp_path):
    save_pictures(tmp_path, "Normal/NORMAL1.jpeg", "Normal/NORMAL2.jpeg", "Macular Hole/MH1.jpeg")
    report = octfl.check_data(tmp_path)
    assert (report.classes, report.patients) == ({"Macular Hole": 1, "Normal": 2}, 3)
    assert "each volume or picture stands alone" in report.problems[0]


@pytest.mark.parametrize("given", ["", "Publication_Dataset"])
def test_dukes_class_and_patient_come_from_the_volumes_folder(given, tmp_path, cache):
    names = [("AMD2", 1), ("AMD2", 2), ("AMD11", 1), ("NORMAL2", 1)]
    save_pictures(tmp_path, *(f"Publication_Dataset/{who}/TIFFs/8bitTIFFs/0{n}.tif" for who, n in names))
    scans = inventory_of(tmp_path / given, cache).scans
    assert [(s.label, s.patient, s.inherited) for s in scans] == [(w.strip("12"), w, "volume") for w, _ in names]
    assert len({scan.volume for scan in scans}) == 3


def test_octmnist_gives_unrelated_pictures_with_their_labels_and_subsets(tmp_path, cache):
    images = octmnist(tmp_path / "octmnist.npz")

    inventory = inventory_of(tmp_path / "octmnist.npz", cache)

    assert [scan.label for scan in inventory.scans] == ["CNV", "DME", "DRUSEN", "NORMAL"] * 3
    assert [scan.subset for scan in inventory.scans] == ["train"] * 6 + ["val"] * 2 + ["test"] * 4
    assert patient_groups(inventory.scans).tolist() == list(range(12))
    assert any("derives from Kermany" in note for note in inventory.notes)
    for frame in (1, 6, 7, 10):
        np.testing.assert_allclose(
            original_frame(tmp_path, "octmnist.npz", frame).scaled(), images[frame - 1] / 255, atol=1e-6
        )


def test_two_sizes_of_octmnist_are_said_to_be_the_same_scans(tmp_path, cache):
    for name in ("octmnist.npz", "octmnist_64.npz"):
        octmnist(tmp_path / name)
    assert any("the same scans" in problem for problem in inventory_of(tmp_path, cache).problems)


def test_a_pickled_array_is_refused(tmp_path):
    np.savez(tmp_path / "octmnist.npz", train_images=np.array([{}]), train_labels=np.zeros((1, 1), int))
    with pytest.raises(InputError, match="not those of OCTMNIST"):
        octfl.check_data(tmp_path)


@pytest.mark.slow
def test_the_real_scans_are_all_read_and_only_their_copies_are_reported(kermany):
    report = octfl.check_data(kermany)
    assert report.samples == len(list(kermany.glob("*/*.jpeg")))
    assert report.patients == len({path.name.split("-")[1] for path in kermany.glob("*/*.jpeg")})
    assert all("copies" in problem for problem in report.problems)
