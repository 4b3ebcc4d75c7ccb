import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from octfl.audit.identity import record_source, recorded_source
from octfl.data.cache.decoding import prepared_images
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading
from octfl.data.phantoms import phantom
from octfl.data.preprocess.retina import prepare
from octfl.data.readers import original_frame, read_frames
from octfl.data.readers.findings import Flaw, Refused
from octfl.data.records import Preparation
from octfl.review import pictures
from tests.data.makers import SCAN, VOLUME, deepened, encoded, inventory_of, pixels_of, reasons, save, side_by_side
from tests.support import save_pictures

WIDE = phantom("CNV", np.random.default_rng(1))


def tiff(path, pages):
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for pixels, tags in pages:
            Image.fromarray(pixels).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    return path


def test_a_thumbnail_is_no_page(tmp_path):
    path = tiff(tmp_path / "v.tif", [(SCAN[::4, ::4], {254: 1}), *((frame, {}) for frame in VOLUME)])
    np.testing.assert_array_equal(pixels_of(path), VOLUME)


def test_too_many_pages_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("octfl.data.readers.frame.MAX_FRAMES", 2)
    with pytest.raises(Refused, match="frames are past the limit"):
        pixels_of(tiff(tmp_path / "v.tif", [(frame, {}) for frame in VOLUME]))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [6000, 12_000, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side, tmp_path):
    png = encoded(SCAN, "PNG")
    header = b"IHDR" + struct.pack(">2I", side, side) + png[24:29]
    with pytest.raises(Refused, match="past the limit of 32,000,000"):
        pixels_of(save(tmp_path / "a.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]))


def test_odd_pictures_are_loaded_and_flagged(tmp_path, cache):
    lined = np.dstack([SCAN] * 3)
    lined[20] = 255, 0, 0
    save(tmp_path / "A/lined.png", lined)
    save(tmp_path / "A/12-in-16.png", deepened(SCAN, 12))
    save(tmp_path / "A/left.jpg", side_by_side(WIDE))
    save(tmp_path / "A/right.png", side_by_side(WIDE)[:, ::-1].copy())
    save(tmp_path / "A/very-wide.png", np.repeat(WIDE, 3, axis=1))
    save(tmp_path / "A/padded.png", np.pad(WIDE + 9, ((0, 0), (150, 0))))
    save(tmp_path / "A/wedged.png", np.pad(WIDE, ((0, 0), (150, 0)), constant_values=255))

    inventory = inventory_of(tmp_path, cache)

    assert len(inventory.scans) == 7
    assert inventory.flaws == {
        "A/12-in-16.png": [Flaw.NARROW_RANGE],
        "A/left.jpg": [Flaw.SIDE_BY_SIDE],
        "A/lined.png": [Flaw.COLOUR],
        "A/right.png": [Flaw.SIDE_BY_SIDE],
    }


def test_the_crop_gives_the_plain_scan_and_only_touches_its_own_files(tmp_path, cache):
    coloured = np.dstack([side_by_side(WIDE)] * 3)
    coloured[90:93, :192] = 0, 255, 0  # the line that marks the scan's place
    save(tmp_path / "A/plain.png", WIDE)
    save(tmp_path / "A/Screen-1.png", coloured)
    save(tmp_path / "A/screen-2.png", SCAN)
    reading, preparation = Reading(crop={"left": 192, "bottom": 40, "files": "*/screen*"}), Preparation("paper", 32)
    take_inventory(tmp_path, cache, preparation=preparation)  # what is cached without the crop must not be served

    inventory = take_inventory(tmp_path, cache, preparation=preparation, reading=reading)

    assert inventory.flaws == {}
    assert "the crop leaves nothing of its 64 x 48" in reasons(inventory)["A/screen-2.png"]
    expected = prepare(np.float32(WIDE) / 255, preparation)
    np.testing.assert_array_equal(prepared_images(cache, preparation, inventory.scans)[:], [expected] * 2)
    for scan in inventory.scans:
        np.testing.assert_allclose(
            original_frame(tmp_path, scan.file, 1, inventory.crop).scaled(), WIDE / 255, atol=1e-6
        )


def test_content_decides_and_litter_is_never_a_scan_or_a_class(tmp_path, cache):
    litter = [".DS_Store", "A/._B2.JPG", "A/Thumbs.db", "desktop.ini", "__MACOSX/x.png", ".ipynb_checkpoints/x.png"]
    save_pictures(tmp_path, "A/B10.dcm", "A/B2.JPG", "~$labels.xlsx", *litter)
    save(tmp_path / "A/empty.png", b"")
    save(tmp_path / "A/page.jpg", "<html>Not found</html>")
    save(tmp_path / "A/float.tif", np.float32(SCAN))

    inventory = inventory_of(tmp_path, cache)

    assert [(scan.file, scan.label) for scan in inventory.scans] == [("A/B2.JPG", "A"), ("A/B10.dcm", "A")]
    assert {item.file for item in inventory.left_out if item.refused} == {"A/empty.png", "A/page.jpg", "A/float.tif"}
    assert len(inventory.left_out) == 10


def test_specks_slivers_and_blank_pictures_are_prepared_without_a_fault(tmp_path, cache):
    for i, (shape, value) in enumerate([((1, 1), 255), ((1, 900), 9), ((900, 1), 255), ((96, 400), 255), ((9, 9), 0)]):
        save(tmp_path / f"A/{i}.png", np.full(shape, value, np.uint8))
    assert len(take_inventory(tmp_path, cache, preparation=Preparation("retina", 32)).flaws) == 5


def test_the_review_page_shows_a_scan_as_the_run_cropped_it(tmp_path, cache):
    save(tmp_path / "data/A/1.png", side_by_side(SCAN))
    inventory = inventory_of(tmp_path / "data", cache, crop={"left": 48, "bottom": 40})
    record_source(tmp_path / "state", inventory)

    folder, crop = recorded_source(tmp_path / "state")

    original = pictures.original(folder, "A/1.png", 1, inventory.scans[0].pixel_hash, crop)
    shown = pictures.picture(original, small=False).png
    np.testing.assert_array_equal(Image.open(io.BytesIO(shown)), SCAN)


def test_a_small_tiff_of_many_huge_pages_is_refused_before_any_is_decoded(tmp_path):
    """All 4,000 pages point at one strip. It does not decode, so decoding any page would give another error."""
    tags = {256: 5600, 257: 5600, 258: 8, 259: 8, 262: 1, 273: 8, 277: 1, 278: 5600, 279: 8}
    page = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, n) for tag, n in tags.items())
    starts = [16 + number * (len(page) + 4) for number in range(4000)]
    pages = b"".join(page + struct.pack("<I", following) for following in [*starts[1:], 0])
    (tmp_path / "a.tif").write_bytes(b"II*\0" + struct.pack("<I", starts[0]) + bytes(8) + pages)
    with pytest.raises(Refused, match="pixels for a file of its size"):
        next(read_frames(tmp_path / "a.tif"))
