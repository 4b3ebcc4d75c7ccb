import struct
import sys

import numpy as np
import pytest

from octfl.data.inventory.folder import take_inventory
from octfl.data.readers import read_frames
from octfl.data.readers.findings import Refused
from octfl.data.readers.frame import Frame
from octfl.data.readers.heidelberg import e2e_intensity
from tests.data.makers import (
    SCAN,
    VOLUME,
    e2e,
    e2e_image,
    e2e_stored,
    heyex_xml,
    inventory_of,
    pixels_of,
    raw_intensity,
    reasons,
    save,
    vol,
)
from tests.support import save_pictures


def test_a_vol_file_reads_as_eyepy_shows_it_with_missing_data_black(tmp_path):
    import eyepy

    raw = raw_intensity(VOLUME)
    raw[:, :5] = np.finfo(np.float32).max
    frames = list(read_frames(path := save(tmp_path / "v.vol", vol(raw))))

    np.testing.assert_array_equal([frame.pixels for frame in frames], eyepy.import_heyex_vol(path).data)
    assert not frames[0].pixels[:5].any()
    assert (frames[0].metadata.patient, frames[0].metadata.eye, frames[0].flaw) == ("P7", "L", None)
    assert (frames[0].metadata.device, frames[0].metadata.spacing) == ("Heidelberg Engineering", [0.004, 0.01])


def test_a_star_scan_without_a_typed_id_is_read_under_the_scanners_number(tmp_path):
    frames = list(read_frames(save(tmp_path / "v.vol", vol(raw_intensity(VOLUME), patient=b"", pattern=5))))
    assert [(frame.metadata.patient, frame.metadata.series) for frame in frames] == [("heyex-41", "star")] * 3


def test_every_series_of_an_e2e_file_is_read_and_a_damaged_one_is_reported(tmp_path, cache):
    images = list(map(e2e_image, VOLUME))
    series = [(1, b"P1", b"R", images[:2]), (1, b"P1", b"L", [images[0][:-50]]), (1, b"P1", b"L", images[2:])]
    save(tmp_path / "v.e2e", e2e(*series, (2, b"", b"?", [e2e_image(SCAN[::-1])])))
    save(tmp_path / "labels.csv", "file,eye,label\nv.e2e,OD,CNV\nv.e2e,OS,NORMAL\nv.e2e#14,,DME\n")

    inventory = inventory_of(tmp_path, cache)

    assert [(s.frame, s.volume, s.patient, s.eye, s.label) for s in inventory.scans] == [
        (1, "v.e2e#11", "P1", "R", "CNV"),
        (2, "v.e2e#11", "P1", "R", "CNV"),
        (3, "v.e2e#13", "P1", "L", "NORMAL"),
        (4, "v.e2e#14", "heyex-2", None, "DME"),
    ]
    assert "hold a series that is damaged" in inventory.problems[0]


def test_an_e2e_value_is_an_unsigned_float_whose_brightness_rises_with_it(tmp_path):
    worked = {63 << 10: 1, 62 << 10: 0.5, 62 << 10 | 512: 0.75, 60 << 10 | 1: 1025 / 8192, 0: 2.0**-63}
    assert e2e_intensity(np.array(list(worked), np.uint16)).tolist() == list(worked.values())
    every = np.arange(2**16).reshape(256, 256)
    (greys,) = pixels_of(save(tmp_path / "v.e2e", e2e((1, b"P1", b"R", [e2e_stored(every)]))))

    up_to_white = greys.ravel()[: (63 << 10) + 1].astype(int)
    assert set(np.diff(up_to_white)) == {0, 1}
    assert (up_to_white[0], up_to_white[-1], greys[-1, -1]) == (0, 255, 0)  # the highest value means no data


def test_an_e2e_scan_keeps_the_pixel_hash_that_eyepys_own_reading_gave_it(tmp_path):
    from eyepy.core.utils import from_e2e_intensity
    from eyepy.io import HeE2eReader

    path = save(tmp_path / "v.e2e", e2e(*((1, b"P1", eye, list(map(e2e_image, VOLUME))) for eye in (b"R", b"L"))))
    with HeE2eReader(path) as reader:
        theirs = [from_e2e_intensity(s.slices[i].get_bscan()) for s in reader.series for i in sorted(s.slices)]
    assert [frame.pixel_hash() for frame in read_frames(path)] == [Frame(f, 255).pixel_hash() for f in theirs]
    np.testing.assert_array_equal(pixels_of(path), [*VOLUME, *VOLUME])


def test_a_vol_file_gives_its_visit_and_its_circle_scan_is_skipped(tmp_path, cache):
    content = bytearray(vol(raw_intensity(VOLUME)))
    struct.pack_into("<Q", content, 88, 133_546_248_000_000_000)  # 10:00 on 11 March 2024
    save(tmp_path / "A/cube.vol", bytes(content))
    save(tmp_path / "A/disc.vol", vol(raw_intensity(SCAN[None]), pattern=2))
    inventory = inventory_of(tmp_path, cache)
    assert [scan.visit for scan in inventory.scans] == ["2024-03-11"] * 3
    assert reasons(inventory)["A/disc.vol"].startswith("skipped: a circle scan")


def test_without_eyepy_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "eyepy.core.utils", None)
    with pytest.raises(Refused, match=r"octfl\[heidelberg\]"):
        pixels_of(save(tmp_path / "v.vol", vol(raw_intensity(VOLUME))))


def test_the_xml_decides_which_pictures_are_bscans_and_in_what_order(tmp_path, cache):
    save_pictures(tmp_path, *(f"v/{name}.tif" for name in ("0A", "1F", "9C", "IR", "stray")))
    save(
        tmp_path / "v/export.xml",
        heyex_xml(("R", "IR.tif", ["9C.TIF", "0A.tif"]), ("L", "IR.tif", ["1F.tif", "x.tif"])),
    )
    save(tmp_path / "labels.csv", "file,frame,label\nv/export.xml,,CNV\nv/export.xml,2,DME\n")

    inventory = inventory_of(tmp_path, cache)

    assert [(s.file, s.volume, s.patient, s.eye, s.label) for s in inventory.scans] == [
        ("v/9C.tif", "v/export.xml#11", "P7", "R", "CNV"),
        ("v/0A.tif", "v/export.xml#11", "P7", "R", "DME"),
        ("v/1F.tif", "v/export.xml#12", "P7", "L", "CNV"),
    ]
    assert list(reasons(inventory)) == ["v/IR.tif", "v/stray.tif"]
    assert inventory.problems == ["v/export.xml lists 1 B-scan that cannot be loaded: x.tif. Export the folder again."]
    alone = take_inventory(tmp_path / "v/export.xml", cache, labelled=False)
    assert ([scan.file for scan in alone.scans], alone.left_out) == (["9C.tif", "0A.tif", "1F.tif"], [])


def test_the_pictures_beside_a_damaged_xml_are_not_taken_for_bscans(tmp_path, cache):
    save_pictures(tmp_path, "A/v/1.tif", "A/v/IR.tif", "A/other.png")
    save(tmp_path / "A/v/export.xml", heyex_xml(("R", "IR.tif", ["1.tif"]))[:-20])
    inventory = inventory_of(tmp_path, cache)
    assert [scan.file for scan in inventory.scans] == ["A/other.png"]
    assert [item.refused for item in inventory.left_out] == [True] * 3


def test_eyepys_sample_exports(kermany, cache):
    if not (folder := kermany.with_name("heyex")).is_dir():
        pytest.skip("needs eyepy's sample exports beside Kermany's scans")
    inventory = inventory_of(folder, cache)
    assert [scan.eye for scan in inventory.scans] == ["R"] * 20
    assert [scan.file.split("/")[-1] for scan in inventory.scans[10:]] == [f"B{i}.tif" for i in range(1, 11)]
    assert inventory.scans[-1].visit == "2000-01-01"
    assert "show as white" in inventory.problems[0]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("scan", b"FOCTFDA\2", "Topcon .fda"),
        ("a.FDS", b"", "Topcon .fds"),
        ("P1_Macular Cube 512x128_cube_z.img", bytes(99), "Zeiss .img"),
        ("a.nii.gz", b"\x1f\x8b", "NIfTI"),
        ("a.png", b"RIFF\0\0\0\0WEBP", "WebP"),
    ],
)
def test_a_format_without_a_reader_is_named_with_advice(name, content, named, tmp_path):
    with pytest.raises(Refused, match=f"{named} files; export DICOM"):
        pixels_of(save(tmp_path / name, content))
