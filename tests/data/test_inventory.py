import json
import shutil

import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.data import decoding
from octfl.data.cache import ArrayStore
from octfl.data.inventory import take_inventory
from octfl.data.records import Preparation, Scan, patient_groups
from octfl.errors import InputError
from tests.support import dicom, fingerprint, picture, save_pictures


def labelled(inventory):
    return [(scan.file, scan.label, scan.patient) for scan in inventory.scans]


def test_labels_come_from_folders_never_from_names_and_scans_are_in_natural_order(tmp_path, cache):
    save_pictures(tmp_path, "DME/CNV-12-10.png", "DME/CNV-12-2.png", "CNV/x.png")
    assert labelled(take_inventory(tmp_path, cache)) == [
        ("CNV/x.png", "CNV", None),
        ("DME/CNV-12-2.png", "DME", "12"),
        ("DME/CNV-12-10.png", "DME", "12"),
    ]


def test_a_table_outranks_folders_and_its_paths_may_be_loose(tmp_path, cache):
    save_pictures(tmp_path, "A/1.png", "A/2.png", "A/3.png", "A/4.png", "A/5.png")
    (tmp_path / "labels.csv").write_text(
        "file,label,patient\nA/1.png,CNV,p\nC:\\scans\\a\\2.PNG,cnv. ,p\n3,healthy,q\n"
        "A/4.png,CNV,\nA/4.png,DME,\ngone.png,CNV,\n"
    )
    inventory = take_inventory(tmp_path, cache, spellings={"Healthy": "NORMAL"})

    assert [scan.label for scan in inventory.scans] == ["CNV", "CNV", "NORMAL", None, None]
    problems = " ".join(inventory.problems)
    assert all(text in problems for text in ("name no scan (rows 7)", "(rows 5 and 6)", "A/5.png"))


def test_a_name_that_fits_two_files_is_an_error(tmp_path, cache):
    save_pictures(tmp_path, "A/1.png", "B/1.png")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,CNV\n")
    with pytest.raises(InputError, match="row 2: the name fits several"):
        take_inventory(tmp_path, cache)


def test_a_frames_own_row_outranks_its_volumes_and_a_copied_volume_counts_once(tmp_path, cache):
    dicom(np.stack([picture(i) for i in range(3)]), PatientID="p").save_as(tmp_path / "v", enforce_file_format=True)
    shutil.copy(tmp_path / "v", tmp_path / "w")
    (tmp_path / "labels.csv").write_text("file,frame,label\nv,,DME\nv,2,NORMAL\n")
    scans = take_inventory(tmp_path, cache).scans
    assert [(s.frame, s.label, s.patient) for s in scans] == [(1, "DME", "p"), (2, "NORMAL", "p"), (3, "DME", "p")]


def test_data_check_accounts_for_every_file_and_writes_none(tmp_path, cli):
    save_pictures(tmp_path, "CNV/a-1-1.png", "DME/a-2-1.png", "CNV/._a-1-1.png")
    shutil.copy(tmp_path / "CNV/a-1-1.png", tmp_path / "DME/a-3-1.png")
    (tmp_path / "CNV/broken.jpeg").write_bytes(b"")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "CNV/loop").symlink_to(tmp_path)
    before = fingerprint(tmp_path)

    result = cli("data", "check", tmp_path, "--json")

    report = json.loads(result.out)
    assert result.status == 0
    assert list(report) == ["samples", "patients", "classes", "skipped", "problems"]
    assert (report["samples"], report["patients"], report["classes"]) == (3, 3, {"CNV": 1, "DME": 2})
    assert {item["file"] for item in report["skipped"]} == {
        "CNV/._a-1-1.png",
        "CNV/broken.jpeg",
        "notes.txt",
        "CNV/loop/",
    }
    assert any("different labels" in problem for problem in report["problems"])
    assert fingerprint(tmp_path) == before


def test_only_new_and_changed_files_are_decoded(tmp_path, cache):
    preparation = Preparation("paper", 32)
    save_pictures(tmp_path / "data", "A/1.png", "A/2.png")
    first = take_inventory(tmp_path / "data", cache, preparation=preparation).scans
    (tmp_path / "data").rename(tmp_path / "moved")
    Image.fromarray(np.full((32, 32), 77, np.uint8)).save(tmp_path / "moved/A/2.png")

    second = take_inventory(tmp_path / "moved", cache, preparation=preparation).scans

    assert [a.pixel_hash == b.pixel_hash for a, b in zip(first, second, strict=True)] == [True, False]
    assert (decoding.prepared_images(cache, preparation, second)[1:] == 77).all()
    assert (cache.folder / "paper-32x32.bin").stat().st_size == 3 * 32 * 32


def test_half_a_row_left_by_a_crash_does_not_shift_later_rows(cache):
    store = ArrayStore(cache, "rows", (4,), np.uint8)
    store.add({"a": np.arange(4)})
    with (cache.folder / "rows-4.bin").open("ab") as file:
        file.write(b"\xff\xff")
    store.add({"b": np.arange(4, 8)})
    assert store.rows(["b", "a"])[:].tolist() == [[4, 5, 6, 7], [0, 1, 2, 3]]


def test_identical_pixels_link_patients():
    scans = [Scan(f"{i}", 1, pixels, patient=who) for i, (pixels, who) in enumerate(["xa", "ya", "yb", "zb", "wc"])]
    assert patient_groups(scans).tolist() == [0, 0, 0, 0, 1]


def test_the_real_scans_are_all_read(kermany):
    report = octfl.check_data(kermany)
    assert report.samples == len(list(kermany.glob("*/*.jpeg")))
    assert report.patients == len({path.name.split("-")[1] for path in kermany.glob("*/*.jpeg")})
