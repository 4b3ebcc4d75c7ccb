import shutil
import struct
import zlib

import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.fileset import FileSet

import octfl
from octfl.data.cases import patient_groups
from octfl.data.readers import dicom as dicom_reader
from octfl.data.readers import original_frame, read_frames
from octfl.data.readers.findings import Flaw, Refused
from tests.data.makers import (
    SCAN,
    VOLUME,
    encapsulated,
    encoded,
    inventory_of,
    item,
    pixels_of,
    reasons,
    save,
    save_in_syntax,
)
from tests.support import dicom, picture

LOSSLESS = [
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
]
STORAGE = "1.2.840.10008.5.1.4.1.1"


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_every_lossless_syntax_and_depth_gives_the_same_volume(syntax, bits, tmp_path):
    frames = read_frames(save_in_syntax(tmp_path / "v", syntax, bits))
    np.testing.assert_allclose([frame.scaled() for frame in frames], VOLUME / 255, atol=2e-4)


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000])
def test_lossy_syntaxes_come_close(syntax, tmp_path):
    np.testing.assert_allclose(np.int16(pixels_of(save_in_syntax(tmp_path / "v", syntax))), VOLUME, atol=2)


@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K])
def test_high_throughput_jpeg_2000(syntax, tmp_path):
    ramp = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)
    codestream = bytes.fromhex(  # the ramp, as OpenJPH encodes it
        "ff4fff510029400000000008000000080000000000000000000000080000000800000000000000000001070101ff50000800"
        "0200000002ff52000c00020001000504044001ff5c00132048505050505050505050505050484848ff64001700014f70656e"
        "4a50482056657220302e32362e332eff90000a0000000000490001ff93c025db008774000000c012c01280e2000774002201"
        "877400c012c013000000c274008e8e00435400c025805480aaa9e27400bef7fec00001ecb600ffd9"
    )
    np.testing.assert_array_equal(
        pixels_of(save(tmp_path / "v", encapsulated(dicom(ramp), syntax, [codestream]))), [ramp]
    )


def jpeg2000(change):
    dataset = dicom(VOLUME, Manufacturer="Carl Zeiss Meditec")
    dataset.compress(uid.JPEG2000Lossless)
    return encapsulated(dataset, uid.JPEG2000Lossless, change(list(generate_frames(dataset.PixelData))))


def in_syntax(syntax, pixels=SCAN, bits=8):
    return encapsulated(dicom(pixels, bits), syntax, [encoded(SCAN, "JPEG")])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: in_syntax(uid.JPEGExtended12Bit, SCAN.astype(np.uint16), 12), "JPEG Extended.* 12 bits; .*uncompr"),
        (lambda: in_syntax(uid.MPEG4HP41), "cannot decode the transfer syntax MPEG-4"),
        (lambda: jpeg2000(lambda frames: [frame[100:] + frame[:100] for frame in frames]), "scrambled Zeiss"),
        (lambda: jpeg2000(lambda frames: frames[:2]), "does not hold the 3 frames"),
        (lambda: jpeg2000(lambda frames: frames * 2), "does not hold the 3 frames"),
        (lambda: jpeg2000(lambda frames: [frame[:-200] for frame in frames]), "cut off"),
        (lambda: jpeg2000(lambda frames: [*frames[:2], frames[2][:900]]), "at frame 3, it is damaged or cut off"),
        (
            lambda: encapsulated(dicom(SCAN.astype("u2"), 12), uid.JPEG2000, [encoded(SCAN, "JPEG2000")]),
            "8 bits.*12 bits",
        ),
        (lambda: jpeg2000(lambda frames: [f[:8] + struct.pack(">2I", 10**6, 10**6) + f[16:] for f in frames]), "size"),
        (lambda: in_syntax(uid.JPEGBaseline8Bit, SCAN.T.copy()), "another size"),
        (lambda: dicom(VOLUME, NumberOfFrames=2), "does not fit the 2 frames"),
        (lambda: dicom(VOLUME, NumberOfFrames=4), "cut off at frame 4, or does not fit the 4 frames"),
        (lambda: dicom(SCAN, Rows=60000, Columns=60000), "past the limit of 32,000,000"),
        (lambda: dicom(SCAN, NumberOfFrames=10**9), "past the limit of 4,096"),
        (lambda: dicom(SCAN, BurnedInAnnotation="YES"), "burned into its pixels.*load_burned_in"),
    ],
)
def test_what_cannot_be_trusted_is_refused_with_its_cause(make, reason, tmp_path):
    with pytest.raises(Refused, match=reason):
        pixels_of(save(tmp_path / "v", make()))


def test_zeros_after_the_last_frame_are_ignored(tmp_path):
    dataset = dicom(VOLUME)
    dataset.PixelData += bytes(128)
    np.testing.assert_array_equal(pixels_of(save(tmp_path / "v", dataset)), VOLUME)


def test_an_ordinary_zeiss_file_loads(tmp_path):
    np.testing.assert_array_equal(pixels_of(save(tmp_path / "v", jpeg2000(list))), VOLUME)


def test_a_deflated_file_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    content = save_in_syntax(tmp_path / "v", uid.DeflatedExplicitVRLittleEndian).read_bytes()
    meta_end = 144 + int.from_bytes(content[140:144], "little")
    monkeypatch.setattr(dicom_reader, "MAX_INFLATED", 2**20)
    with pytest.raises(Refused, match="unpacks past the limit"):
        pixels_of(save(tmp_path / "v", content[:meta_end] + zlib.compress(bytes(2**21), wbits=-15)))


def test_other_objects_are_skipped_by_kind_whatever_their_modality_says(tmp_path, cache):
    kinds = ["77.1.5.1", "77.1.5.2", "77.1.5.5", "77.1.5.6", "77.1.5.7", "77.1.5.8", "104.1", "66", "66.5", "79.1"]
    for kind in [*kinds, "81.1", "7", "7.1", "7.2", "7.3", "7.4"]:
        save(tmp_path / kind, dicom(VOLUME, SOPClassUID=f"{STORAGE}.{kind}", Modality="OPT"))
    save(tmp_path / "private", dicom(SCAN, SOPClassUID="1.2.276.0.75.2.2.40.6"))
    save(tmp_path / "text", "No DICOM, although a forced read would take it. " * 9)
    save(tmp_path / "A/1.2.826.0.1.7", dicom(SCAN, Modality="OT"))
    save(tmp_path / "A/B.DCM", dicom(picture()))

    inventory = inventory_of(tmp_path, cache)

    found = reasons(inventory)
    assert [scan.file for scan in inventory.scans] == ["A/1.2.826.0.1.7", "A/B.DCM"]
    assert len(found) == 18
    assert all(reason.startswith("skipped") for reason in found.values())
    assert found["77.1.5.1"] == "skipped: DICOM Ophthalmic Photography 8 Bit Image"
    assert len({found[kind] for kind in kinds}) == len(kinds)


def test_secondary_captures_and_burned_in_text_load_on_request_and_take_the_crop(tmp_path, cache):
    save(tmp_path / "A/burned", dicom(SCAN, BurnedInAnnotation="YES"))
    save(tmp_path / "A/capture", dicom(np.dstack([SCAN] * 3), 8, "RGB", SOPClassUID=uid.SecondaryCaptureImageStorage))
    save(tmp_path / "A/plain", dicom(SCAN))
    assert len(inventory_of(tmp_path, cache).scans) == 1

    scans = inventory_of(tmp_path, cache, load_burned_in=True, load_secondary_captures=True, crop={"top": 8}).scans

    assert [len(original_frame(tmp_path, scan.file, 1, scan.crop).scaled()) for scan in scans] == [40, 40, 48]
    assert len(inventory_of(tmp_path, cache).scans) == 1


def anatomy(side):
    return item(FrameAnatomySequence=[item(FrameLaterality=side)])


@pytest.mark.parametrize(
    ("tags", "eyes"),
    [
        ({"ImageLaterality": "R"}, ["R"] * 3),
        ({"Laterality": "L", "ImageLaterality": ""}, ["L"] * 3),
        ({"SharedFunctionalGroupsSequence": [anatomy("L")]}, ["L"] * 3),
        (
            {
                "SharedFunctionalGroupsSequence": [anatomy("L")],
                "PerFrameFunctionalGroupsSequence": [item(), anatomy("R")],
            },
            ["L", "R", "L"],
        ),
        ({"ImageLaterality": "R", "Laterality": "L"}, [None] * 3),
        ({"ImageLaterality": "B"}, [None] * 3),
        ({"SharedFunctionalGroupsSequence": []}, [None] * 3),
    ],
)
def test_the_eye_comes_from_any_of_its_places_unless_they_disagree(tags, eyes, tmp_path):
    assert [frame.metadata.eye for frame in read_frames(save(tmp_path / "v", dicom(VOLUME, **tags)))] == eyes


def test_series_are_listed_with_anatomy_and_spacing_and_can_be_left_out(tmp_path, cache):
    shared = item(PixelMeasuresSequence=[item(PixelSpacing=[0.004, 0.012])])
    backwards = [item(FrameContentSequence=[item(InStackPositionNumber=3 - i)]) for i in range(3)]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": backwards}
    save(tmp_path / "A/1", dicom(VOLUME, SeriesDescription="Macular Cube", PixelSpacing=[1, 1], **groups))
    save(tmp_path / "A/2", dicom(picture(), AnatomicRegionSequence=[item(CodeMeaning="Optic nerve head")]))

    series = octfl.check_data(tmp_path).series
    inventory = inventory_of(tmp_path, cache, skip_series="OPTIC")

    assert series == {"Macular Cube, pixels 4 µm deep and 12 µm wide": 3, "Optic nerve head": 1}
    assert reasons(inventory) == {"A/2": "skipped: its series fits 'skip_series'"}
    assert [scan.frame for scan in inventory.scans] == [1, 2, 3]
    np.testing.assert_array_equal(pixels_of(tmp_path / "A/1"), VOLUME)


@pytest.mark.parametrize(("given", "spacing"), [([0.004, 0.012], [0.004, 0.012]), ([1, 1], None), (0.004, None)])
def test_the_device_is_read_and_the_spacing_unless_it_is_a_placeholder(given, spacing, tmp_path):
    dataset = dicom(SCAN, Manufacturer="Acme ", ManufacturerModelName="OCT 2", PixelSpacing=given)
    (frame,) = read_frames(save(tmp_path / "v", dataset))
    assert (frame.metadata.device, frame.metadata.spacing) == ("Acme OCT 2", spacing)


def test_a_repeated_uid_counts_once_or_is_refused(tmp_path, cache):
    save(tmp_path / "A/1", dicom(VOLUME))
    (tmp_path / "B").mkdir()
    shutil.copy(tmp_path / "A/1", tmp_path / "B/2")
    for seed in (3, 4):
        save(tmp_path / f"A/{seed}", dicom(picture(seed), SOPInstanceUID="1.2.3"))

    inventory = inventory_of(tmp_path, cache)

    assert [(scan.file, scan.frame) for scan in inventory.scans] == [("A/1", 1), ("A/1", 2), ("A/1", 3)]
    assert [reason[:22] for reason in reasons(inventory).values()] == [
        "skipped: a copy of A/1",
        *["refused: A/3, A/4 shar"] * 2,
    ]
    assert "whose label is not used" in inventory.problems[0]


def test_a_dicomdir_stands_for_its_tree_and_a_series_of_single_frames_is_one_volume(tmp_path, cache):
    files = FileSet()
    study = {"StudyDate": "20240101", "StudyTime": "1200", "StudyID": "1", "StudyInstanceUID": "1.2.3"}
    series = {"SeriesInstanceUID": "1.2.3.4", "SeriesNumber": 1, "Modality": "OPT"}
    for number, frame in enumerate(VOLUME, 1):
        files.add(dicom(frame.copy(), PatientID="P1", InstanceNumber=number, **study, **series))
    files.write(tmp_path)

    inventory = inventory_of(tmp_path / "DICOMDIR", cache)

    assert [scan.volume for scan in inventory.scans] == [f"{inventory.scans[0].file}#series"] * 3
    assert list(reasons(inventory)) == ["DICOMDIR"]


def test_both_eyes_and_all_visits_of_a_patient_stay_together(tmp_path, cache):
    for seed, (patient, eye) in enumerate(["1R", "1L", "1R", "2R"]):
        save(tmp_path / f"A/{seed}", dicom(picture(seed), PatientID=patient, ImageLaterality=eye))
    assert patient_groups(inventory_of(tmp_path, cache).scans).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("patient", ["", "ANON", "STUDY"])
def test_without_real_patient_ids_a_split_by_patient_is_said_to_be_impossible(patient, tmp_path, cache):
    for seed in range(3):
        save(tmp_path / f"A/{seed}", dicom(picture(seed), PatientID=patient))
    (problem,) = inventory_of(tmp_path, cache).problems
    assert "a split by patient is impossible" in problem
    assert "'patient' column" in problem


def test_constant_frames_and_dim_volumes_are_reported_but_one_dim_frame_is_not(tmp_path, cache):
    save(tmp_path / "A/blank", dicom(np.stack([SCAN, SCAN * 0])))
    save(tmp_path / "A/dim", dicom(VOLUME.astype(np.uint16), 16))
    save(tmp_path / "A/fine", dicom(np.stack([SCAN, SCAN // 32])))
    assert inventory_of(tmp_path, cache).flaws == {"A/blank": [Flaw.CONSTANT], "A/dim": [Flaw.NARROW_RANGE]}


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_a_long_volume_with_long_functional_groups_and_fragmented_frames(syntax, tmp_path):
    volume = np.stack([picture(seed, (16, 16)) // 8 for seed in range(49)])
    dataset = dicom(volume, PerFrameFunctionalGroupsSequence=[anatomy("RL"[i % 2]) for i in range(49)])
    if syntax.is_compressed:
        dataset.compress(syntax)
        dataset.PixelData = encapsulate(list(generate_frames(dataset.PixelData)), fragments_per_frame=2, has_bot=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    frames = list(read_frames(save(tmp_path / "v", dataset)))
    np.testing.assert_array_equal([frame.pixels for frame in frames], volume)
    assert "".join(frame.metadata.eye for frame in frames) == "RL" * 24 + "R"
