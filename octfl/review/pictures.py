"""The original B-scans as PNG, served only if their pixels are those that the log names."""

import io
import zlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from octfl.audit.identity import recorded_source
from octfl.common.errors import InputError
from octfl.data.readers import original_frame
from octfl.data.readers.frame import Crop, Metadata

_THUMBNAIL = (256, 160)


class NoPicture(InputError):
    """The scan that the log names cannot be shown. The message names no file, which could give away a class."""


def data_folder(state: Path, given: Path | None) -> Path:
    """Find the folder that holds the site's scans."""
    folder = given or recorded_source(state)[0]
    if folder is None:
        raise InputError(f"{state} does not record where the site's scans are. Give their folder with --data.")
    if not folder.is_dir():
        raise InputError(f"The site's scans are not at {folder}. Give the folder where they are now with --data.")
    return folder


class Original(NamedTuple):
    """Where a scan is, and its pixel hash. `stamp` changes whenever the file does."""

    folder: Path
    file: str
    frame: int
    image: str
    crop: Crop | None
    stamp: tuple[int, int, int]


def original(folder: Path, file: str, frame: int, image: str, crop: Crop | None) -> Original:
    """Find the file of the scan whose pixel hash is `image`."""
    try:
        stat = (folder / file).stat()
    except OSError:
        raise NoPicture(f"The scan's file is not in {folder}. If the scans have moved, restart with --data.") from None
    return Original(folder, file, frame, image, crop, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=16)
def pixels(scan: Original) -> tuple[np.ndarray, Metadata]:
    """Decode the scan to values from 0 to 1, and give the file's metadata for it."""
    try:
        found = original_frame(scan.folder, scan.file, scan.frame, scan.crop)
    except InputError:
        raise NoPicture("The scan's file can no longer be read. Restore it, or run a new job.") from None
    if found.pixel_hash() != scan.image:
        raise NoPicture(
            "The file's pixels no longer match the audit log, so it is not the scan that the method judged. "
            "Restore the file and the site's crop as they were, or review a later run."
        )
    return found.scaled(), found.metadata


def encoded(picture: Image.Image) -> bytes:
    """Encode a picture as PNG."""
    out = io.BytesIO()
    picture.save(out, "PNG", compress_level=1, compress_type=zlib.Z_RLE)  # speckle has no repeats to look for
    return out.getvalue()


class Picture(NamedTuple):
    """A scan as PNG, and what its file says `about` it: the eye, visit, device, and height and width in millimetres."""

    png: bytes
    about: dict[str, object]


@lru_cache(maxsize=256)
def picture(scan: Original, small: bool) -> Picture:
    """Encode the scan, at full size or as a thumbnail."""
    values, metadata = pixels(scan)
    brightest = float(values.max())
    gain = 255 / brightest if 0 < brightest < 0.25 else 255  # 12-bit values in a 16-bit file would look black
    image = Image.fromarray(np.rint(values * gain).astype(np.uint8))
    if small:
        image.thumbnail(_THUMBNAIL)
    millimetres = metadata.spacing and np.multiply(metadata.spacing, values.shape).tolist()
    about = {"eye": metadata.eye, "visit": metadata.visit, "device": metadata.device, "millimetres": millimetres}
    return Picture(encoded(image), dict(about))
