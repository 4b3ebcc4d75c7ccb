import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from octfl.data.readers import read_frames
from octfl.data.readers.frame import Frame, Refused, Skipped
from tests.support import dicom, picture

SCAN = picture()


def rotated_with_exif(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to show
    Image.fromarray(np.rot90(SCAN)).save(path, "PNG", exif=exif)


def palette(path):
    image = Image.fromarray(255 - SCAN).convert("P")
    image.putpalette([255 - i for i in range(256) for _ in range(3)])
    image.save(path, "PNG")


def compressed(path):
    dataset = dicom(SCAN)
    dataset.compress(uid.RLELossless)
    dataset.save_as(path, enforce_file_format=True)


def bare_dicom(path):
    dataset = dicom(SCAN)
    del dataset.file_meta
    dataset.save_as(path, implicit_vr=True)


def as_dicom(*arguments):
    return lambda path: dicom(*arguments).save_as(path, enforce_file_format=True)


FORMS = {
    "png": lambda path: Image.fromarray(SCAN).save(path, "PNG"),
    "tiff": lambda path: Image.fromarray(SCAN).save(path, "TIFF", compression="tiff_lzw"),
    "bmp": lambda path: Image.fromarray(SCAN).save(path, "BMP"),
    "png-16": lambda path: Image.fromarray(SCAN * np.uint16(257)).save(path, "PNG"),
    "tiff-16": lambda path: Image.fromarray(SCAN * np.uint16(257)).save(path, "TIFF"),
    "tiff-16-white-is-zero": lambda path: Image.fromarray(~(SCAN * np.uint16(257))).save(
        path, "TIFF", tiffinfo={262: 0}
    ),
    "rgb": lambda path: Image.fromarray(SCAN).convert("RGB").save(path, "PNG"),
    "rgba": lambda path: Image.fromarray(SCAN).convert("RGBA").save(path, "PNG"),
    "palette": palette,
    "exif": rotated_with_exif,
    "dicom": as_dicom(SCAN),
    "dicom-12": as_dicom(np.rint(SCAN / 255 * 4095).astype(np.uint16), 12),
    "dicom-monochrome1": as_dicom(255 - SCAN, 8, "MONOCHROME1"),
    "dicom-rle": compressed,
    "dicom-without-preamble": bare_dicom,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_lossless_form_gives_the_same_scan_whatever_its_name(form, tmp_path):
    FORMS[form](tmp_path / "scan")
    (frame,) = read_frames(tmp_path / "scan")
    np.testing.assert_allclose(frame.scaled(), SCAN / 255, atol=2e-4)


def test_volumes_give_their_frames_in_order(tmp_path):
    volume = np.stack([picture(seed) for seed in range(3)])
    dicom(volume, PatientID="p1").save_as(tmp_path / "v.dcm", enforce_file_format=True)
    first, *rest = map(Image.fromarray, volume)
    first.save(tmp_path / "v.tif", save_all=True, append_images=rest)

    for name in ("v.dcm", "v.tif"):
        np.testing.assert_array_equal([frame.pixels for frame in read_frames(tmp_path / name)], volume)
    assert next(read_frames(tmp_path / "v.dcm")).patient == "p1"


def test_the_pixel_hash_is_a_stored_format():
    # printf '1x2/255\1\2' | sha256sum
    assert (
        Frame(np.array([[1, 2]], np.uint8), 255).pixel_hash()
        == "a5e2d54a6fe04d63e8cad5728a6a1dd4bb799c94765b6ba0147c34e8849bcdbd"
    )


def test_a_fundus_photo_is_skipped_and_burned_in_text_is_refused(tmp_path):
    dicom(SCAN, SOPClassUID=uid.OphthalmicPhotography8BitImageStorage).save_as(tmp_path / "a", enforce_file_format=True)
    dicom(SCAN, BurnedInAnnotation="YES").save_as(tmp_path / "b", enforce_file_format=True)
    with pytest.raises(Skipped, match="Photography"):
        list(read_frames(tmp_path / "a"))
    with pytest.raises(Refused, match="burned"):
        list(read_frames(tmp_path / "b"))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("form", ["png", "tiff", "dicom"])
def test_a_cut_off_file_is_refused(form, tmp_path):
    FORMS[form](path := tmp_path / "scan")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(Refused, match="export it again"):
        list(read_frames(path))


def test_an_absurd_size_is_refused_before_decoding(tmp_path):
    dicom(SCAN, Rows=60000, Columns=60000).save_as(tmp_path / "huge", enforce_file_format=True)
    with pytest.raises(Refused, match="past the limit"):
        list(read_frames(tmp_path / "huge"))
