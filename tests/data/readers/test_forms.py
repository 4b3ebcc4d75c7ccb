"""One scan in every lossless form, and every form cut off."""

import hashlib

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from octfl.common.errors import InputError
from octfl.data.cache.decoding import prepared_images
from octfl.data.inventory.folder import take_inventory
from octfl.data.preprocess.transforms import PrepareScan
from octfl.data.readers import original_frame, read_frames
from octfl.data.readers.findings import Refused, Skipped
from octfl.data.readers.frame import Frame
from octfl.data.records import Preparation
from tests.data.makers import (
    SCAN,
    VOLUME,
    deepened,
    e2e,
    e2e_image,
    pixels_of,
    raw_intensity,
    save,
    save_in_syntax,
    vol,
)
from tests.support import dicom

DEEP = deepened(SCAN, 16)


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to show
    return lambda path: save(path, np.rot90(SCAN).copy(), format=kind, exif=exif)


def palette(path):
    image = Image.fromarray(255 - SCAN).convert("P")
    image.putpalette([255 - i for i in range(256) for _ in range(3)])
    image.save(path, "PNG")


def palette_dicom(path):
    dataset = dicom(255 - SCAN, 8, "PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(
            f"{colour}PaletteColorLookupTableData", "OW", (np.arange(256)[::-1] * 257).astype("<u2").tobytes()
        )
    save(path, dataset)


def bare(**encoding):
    def write(path):
        dataset = dicom(SCAN)
        del dataset.file_meta
        save(path, dataset, **encoding)

    return write


def pages(path):
    first, *rest = map(Image.fromarray, VOLUME)
    first.save(path, "TIFF", save_all=True, append_images=rest)


def in_syntax(syntax, bits=8, pixels=SCAN):
    return lambda path: save_in_syntax(path, syntax, bits, pixels)


FORMS = {
    "png": lambda path: save(path, SCAN, format="PNG"),
    "tiff": lambda path: save(path, SCAN, format="TIFF", compression="tiff_lzw"),
    "bmp": lambda path: save(path, SCAN, format="BMP"),
    "png-16": lambda path: save(path, DEEP, format="PNG"),
    "tiff-16": lambda path: save(path, DEEP, format="TIFF"),
    "tiff-16-big-endian": lambda path: save(path, DEEP.astype(">u2"), format="TIFF"),
    "tiff-white-is-zero": lambda path: save(path, SCAN, format="TIFF", tiffinfo={262: 0}),
    "tiff-16-white-is-zero": lambda path: save(path, ~DEEP, format="TIFF", tiffinfo={262: 0}),
    "rgb": lambda path: save(path, np.dstack([SCAN] * 3), format="PNG"),
    "rgba": lambda path: Image.fromarray(SCAN).convert("RGBA").save(path, "PNG"),
    "white-through-alpha": lambda path: save(path, np.dstack([np.full_like(SCAN, 255), SCAN]), format="PNG"),
    "palette": palette,
    "turned-png": turned("PNG"),
    "turned-tiff": turned("TIFF"),
    "dicom": lambda path: save(path, dicom(SCAN)),
    "dicom-12": lambda path: save(path, dicom(deepened(SCAN, 12), 12)),
    "dicom-16": lambda path: save(path, dicom(DEEP, 16)),
    "dicom-signed": lambda path: save(path, dicom((DEEP.astype(int) - 2**15).astype(np.int16), 16)),
    "dicom-monochrome1": lambda path: save(path, dicom(255 - SCAN, 8, "MONOCHROME1", PresentationLUTShape="INVERSE")),
    "dicom-rgb": lambda path: save(path, dicom(np.dstack([SCAN] * 3), 8, "RGB")),
    "dicom-palette": palette_dicom,
    "dicom-bare-implicit": bare(implicit_vr=True),
    "dicom-bare-explicit": bare(implicit_vr=False),
    "dicom-bare-big-endian": bare(implicit_vr=False, little_endian=False),
    "dicom-without-preamble": lambda path: path.write_bytes(save(path, dicom(SCAN)).read_bytes()[132:]),
    "dicom-deflated": in_syntax(uid.DeflatedExplicitVRLittleEndian),
    "dicom-rle": in_syntax(uid.RLELossless),
    "dicom-jpeg-lossless": in_syntax(uid.JPEGLosslessSV1, 12),
    "dicom-jpeg-ls": in_syntax(uid.JPEGLSLossless),
    "dicom-jpeg-2000": in_syntax(uid.JPEG2000Lossless, 16),
    "vol": lambda path: save(path, vol(raw_intensity(SCAN[None]), pattern=1)),
    "e2e": lambda path: save(path, e2e((1, b"P1", b"R", [e2e_image(SCAN)]))),
}
VOLUMES = {
    "tiff": pages,
    "dicom": in_syntax(uid.ExplicitVRLittleEndian, 12, VOLUME),
    "dicom-deflated": in_syntax(uid.DeflatedExplicitVRLittleEndian, 8, VOLUME),
    "dicom-jpeg-ls": in_syntax(uid.JPEGLSLossless, 8, VOLUME),
    "vol": lambda path: save(path, vol(raw_intensity(VOLUME))),
    "e2e": lambda path: save(path, e2e((1, b"P1", b"R", list(map(e2e_image, VOLUME))))),
}


def test_every_lossless_form_gives_the_same_prepared_array_whatever_its_name(tmp_path, cache):
    for name, write in FORMS.items():
        write(tmp_path / name)
    preparation = Preparation("retina", 48)

    inventory = take_inventory(tmp_path, cache, preparation=preparation, labelled=False)

    assert (inventory.left_out, inventory.problems, len(inventory.scans)) == ([], [], len(FORMS))
    expected = PrepareScan(preparation)(np.float32(SCAN) / 255)
    for scan, image in zip(inventory.scans, prepared_images(cache, preparation, inventory.scans)[:], strict=True):
        np.testing.assert_allclose(
            original_frame(tmp_path, scan.file, 1).scaled(), SCAN / 255, atol=2e-4, err_msg=scan.file
        )
        np.testing.assert_allclose(image.astype(int), expected, atol=1, err_msg=scan.file)


@pytest.mark.parametrize("form", VOLUMES)
def test_a_volume_gives_its_frames_in_order_and_any_one_alone(form, tmp_path):
    VOLUMES[form](tmp_path / "v")
    np.testing.assert_allclose([frame.scaled() for frame in read_frames(tmp_path / "v")], VOLUME / 255, atol=2e-4)
    np.testing.assert_allclose(original_frame(tmp_path, "v", 3).scaled(), VOLUME[2] / 255, atol=2e-4)
    with pytest.raises(InputError, match="has no frame 4"):
        original_frame(tmp_path, "v", 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "write",
    [*VOLUMES.values(), FORMS["png"], FORMS["tiff"], FORMS["bmp"], lambda path: save(path, SCAN, format="JPEG")],
    ids=[*VOLUMES, "png", "lzw", "bmp", "jpeg"],
)
def test_a_file_cut_off_anywhere_is_refused_unless_no_pixel_is_lost(write, tmp_path):
    write(path := tmp_path / "scan.dcm")
    whole, content, refusals = pixels_of(path), path.read_bytes(), 0
    for length in [*range(0, 500, 29), *range(500, len(content), len(content) // 30), len(content) - 9]:
        path.write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(pixels_of(path), whole, err_msg=f"cut at {length}")
        except Refused:
            refusals += 1
        except Skipped:
            pytest.fail(f"cut at {length}, it is skipped")
    assert refusals > 30


def test_the_pixel_hash_is_a_stored_format():
    expected = hashlib.sha256(b"1x2/255\1\2").hexdigest()
    assert Frame(np.array([[1, 2]], np.uint8), 255).pixel_hash() == expected
