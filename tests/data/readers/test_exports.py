"""Files as converters and archives write them: the wrong range, other content, and one volume in several files."""

import hashlib

import numpy as np
import pytest
from pydicom.sr.codedict import codes

import octfl
from octfl.audit.identity import claim_state, register
from octfl.audit.withdrawn import read_withdrawn
from octfl.data.cases import case_numbers
from octfl.data.phantoms import phantom
from octfl.data.readers import original_frame, read_frames
from octfl.data.records import slice_order
from tests.data.makers import VOLUME, inventory_of, item, labels, reasons, save, suggested
from tests.support import dicom, picture, save_pictures

FULL = VOLUME / VOLUME.max()


def patients(inventory):
    return [scan.patient for scan in inventory.scans]


@pytest.mark.parametrize(
    ("white", "bits", "kind"),
    [
        (100, 16, "u2"),
        (255, 16, "u2"),
        (4095, 16, "u2"),
        (16383, 16, "u2"),
        (100, 12, "u2"),
        (15, 8, "u1"),
        (100, 8, "u1"),
        (100, 10, "u2"),
        (1023, 12, "u2"),
    ],
)
def test_a_volume_in_a_sliver_of_its_range_loads_at_full_brightness_on_one_scale(white, bits, kind, tmp_path):
    save(tmp_path / "v", dicom(np.rint(FULL * white).astype(kind), bits))
    frames = list(read_frames(tmp_path / "v"))
    np.testing.assert_allclose([frame.scaled() for frame in frames], FULL, atol=0.7 / white)
    np.testing.assert_array_equal(original_frame(tmp_path, "v", 3).pixels, frames[2].pixels)


def test_signed_inverted_and_marked_values_are_stretched_too(tmp_path):
    values = np.rint(FULL * 100)
    marked = values[0].astype(np.uint16)
    marked[0, :2] = 65535, 3000
    save(tmp_path / "signed", dicom(values.astype(np.int16), 16))
    save(tmp_path / "inverted", dicom((100 - values).astype(np.uint16), 16, "MONOCHROME1"))
    save(tmp_path / "marked.png", marked)
    for name in ("signed", "inverted", "marked.png"):
        np.testing.assert_allclose(original_frame(tmp_path, name, 1).scaled()[1:], FULL[0, 1:], atol=0.03)


def test_a_stretched_scan_keeps_the_hash_that_logs_hold_and_is_fit_to_classify(tmp_path, cache):
    stored = (phantom("CNV", np.random.default_rng(0)) / 255 * 100).astype("<u2")
    save(tmp_path / "CNV/v", dicom(stored, 16))
    (scan,) = inventory_of(tmp_path, cache).scans
    height, width = stored.shape
    assert scan.pixel_hash == hashlib.sha256(f"{height}x{width}/65535".encode() + stored.tobytes()).hexdigest()
    assert not scan.flawed


def test_a_scan_that_is_merely_dark_keeps_its_values(tmp_path):
    values = np.rint(FULL * 93).astype(np.uint8)
    save(tmp_path / "v", dicom(values))
    np.testing.assert_array_equal(original_frame(tmp_path, "v", 1).pixels, values[0])


def test_a_dark_frame_among_bright_ones_stays_dark(tmp_path):
    save(tmp_path / "v", dicom(np.stack([VOLUME[0] // 32, VOLUME[0]])))
    np.testing.assert_array_equal(original_frame(tmp_path, "v", 1).pixels, VOLUME[0] // 32)


def test_a_volume_that_is_black_but_for_one_frame_is_a_problem(tmp_path, cache):
    scan = phantom("CNV", np.random.default_rng(0)).astype(np.uint16)
    save(tmp_path / "CNV/dark", dicom(np.stack([scan * 257, scan, scan * 2]), 16, PatientID="1"))
    save(tmp_path / "CNV/blink", dicom(np.stack([scan * 256, scan * 3, scan * 255]), 16, PatientID="2"))
    (problem,) = inventory_of(tmp_path, cache).problems
    assert "in most of their frames (1 in all): CNV/dark." in problem


def oriented(orientation):
    return item(OphthalmicFrameLocationSequence=[item(OphthalmicImageOrientation=orientation)])


def patterned(value, meaning):
    return {"ScanPatternTypeCodeSequence": [item(CodeValue=value, CodeMeaning=meaning)]}


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"Modality": "OP"}, "a photograph"),
        ({"Modality": "OPTENF"}, "en-face"),
        ({"SharedFunctionalGroupsSequence": [oriented("TRANSVERSE")]}, "en-face"),
        ({"PerFrameFunctionalGroupsSequence": [oriented("TRANSVERSE")] * 3}, "en-face"),
        (patterned(codes.DCM.CircleRasterBScanPattern.value, ""), "circle scan"),
        (patterned(codes.DCM.CircleRadialBScanPattern.value, ""), "circle scan"),
        (patterned("V-17", "Peripapillary circle"), "circle scan"),
    ],
)
def test_other_content_in_the_class_of_b_scans_is_skipped_with_its_reason(tags, reason, tmp_path, cache):
    save(tmp_path / "CNV/other", dicom(VOLUME, **tags))
    save(tmp_path / "CNV/raster", dicom(picture(), **patterned(codes.DCM.RasterBScanPattern.value, "")))
    inventory = inventory_of(tmp_path, cache)
    assert [scan.file for scan in inventory.scans] == ["CNV/raster"]
    assert reasons(inventory)["CNV/other"].startswith("skipped")
    assert reason in reasons(inventory)["CNV/other"]


def test_an_en_face_frame_leaves_the_numbers_of_the_others(tmp_path, cache):
    groups = [oriented("TRANSVERSE"), oriented("LINEAR"), oriented("NONLINEAR")]
    save(tmp_path / "CNV/v", dicom(VOLUME, PerFrameFunctionalGroupsSequence=groups))
    assert [scan.frame for scan in inventory_of(tmp_path, cache).scans] == [2, 3]


@pytest.mark.parametrize("table", [None, "patient,label\n1,CNV\n", "file,label\nCNV/a,CNV\nCNV/b,CNV\nCNV/c,CNV\n"])
def test_a_concatenation_is_one_volume_and_one_case_in_its_own_order(table, tmp_path, cache):
    for name, offset, number in [("a", 2, "1.1"), ("b", 0, "1.1"), ("c", 0, "1.2")]:
        tags = {"ConcatenationUID": number, "ConcatenationFrameOffsetNumber": offset, "SeriesInstanceUID": "1.9"}
        save(tmp_path / "CNV" / name, dicom(picture(ord(name), (2, 24, 32)), PatientID="1", **tags))
    if table:
        save(tmp_path / "labels.csv", table)
    scans = inventory_of(tmp_path, cache).scans
    assert case_numbers(scans).tolist() == [0, 0, 0, 0, 1, 1]
    assert slice_order(scans[:4]) == [2, 3, 0, 1]


@pytest.mark.parametrize(
    ("offsets", "total", "is_whole"),
    [
        ([4, 0, 2], 3, True),
        ([2, 0], None, True),
        ([0], None, False),
        ([2, 4], None, False),
        ([0, 4], None, False),
        ([0, 2], 3, False),
    ],
)
def test_a_concatenation_that_lacks_a_file_is_a_problem(offsets, total, is_whole, tmp_path, cache):
    for offset in offsets:
        tags = {"ConcatenationFrameOffsetNumber": offset, "InConcatenationTotalNumber": total}
        save(tmp_path / f"CNV/{offset}", dicom(picture(offset, (2, 24, 32)), ConcatenationUID="1.1", **tags))
    problems = inventory_of(tmp_path, cache).problems
    assert any("lack another part (1 in all)" in problem for problem in problems) != is_whole


def save_issued(folder, *people):
    for patient, issuer in people:
        pixels = picture(list(f"{patient}{issuer}".encode()))
        save(folder / f"CNV/{patient}{issuer}", dicom(pixels, PatientID=patient, IssuerOfPatientID=issuer))


def test_only_an_id_from_two_issuers_is_renamed_and_a_table_must_tell_them_apart(tmp_path, cache):
    save_issued(tmp_path, ("7", "NORTH"), ("7", "SOUTH"), ("8", "NORTH"), ("8", ""))
    assert patients(inventory_of(tmp_path, cache)) == ["7@NORTH", "7@SOUTH", "8", "8"]

    save(tmp_path / "labels.csv", "patient,label\n7,CNV\n8@NORTH,DME\n")
    inventory = inventory_of(tmp_path, cache)
    assert labels(inventory) == [None, None, "DME", "DME"]
    assert "write it in full: 7@NORTH, 7@SOUTH" in inventory.problems[0]

    save(tmp_path / "labels.csv", "file,patient,label\n7NORTH,7,CNV\n7SOUTH,7,DME\n")
    assert patients(inventory_of(tmp_path, cache))[:2] == ["7@NORTH", "7@SOUTH"]


@pytest.mark.parametrize(("withdrawn", "covered"), [("7", [True, True]), ("7@SOUTH", [False, True])])
def test_scans_and_withdrawals_outlast_the_renaming_of_a_patient(withdrawn, covered, tmp_path, cache):
    state = tmp_path / "state"
    save_issued(tmp_path / "data", ("7", "NORTH"))
    (before,) = register(state, "a", inventory_of(tmp_path / "data", cache).scans)
    save_issued(tmp_path / "data", ("7", "SOUTH"))
    scans = inventory_of(tmp_path / "data", cache).scans
    assert register(state, "a", scans)[0] == before

    claim_state(state, "a")
    octfl.withdraw_patient(state, patient=withdrawn, by="Ana", unseen=True)
    assert list(map(read_withdrawn(state).covers, scans)) == covered


@pytest.mark.parametrize(
    ("structure", "flow"),
    [
        ("OCT/{}/1.png", "OCTA/{}/1.png"),
        ("OCTA-500/OCT/{}/1.png", "OCTA-500/OCT-A/{}/1.png"),
        ("{}/cube/1.png", "{}/Angiography 3x3/1.png"),
        ("{}/1.png", "{}/1_flow.png"),
    ],
)
def test_flow_beside_structure_is_named_and_left_out_by_the_suggestion(structure, flow, tmp_path, cache):
    wanted = [structure.format(patient) for patient in (101, 102)]
    save_pictures(tmp_path, *wanted, flow.format(101), flow.format(102))
    assert "2 files may show angiography" in inventory_of(tmp_path, cache).problems[-1]
    assert [scan.file for scan in suggested(tmp_path, cache)[0].scans] == wanted


@pytest.mark.parametrize(("top", "reported"), [("Durchfluss", True), ("visit 2", False)])
def test_a_folder_of_unknown_name_that_repeats_another_is_named(top, reported, tmp_path, cache):
    save_pictures(tmp_path, *(f"{folder}/{patient}/1.png" for folder in ("OCT", top) for patient in (101, 102)))
    save(tmp_path / "labels.csv", "patient,label\n101,CNV\n102,DME\n")
    problems = inventory_of(tmp_path, cache, path_pattern="*/{patient}/*").problems
    assert [problem.startswith(f"{top}/ repeats") for problem in problems] == [True] * reported
