"""Decoding one file into B-scans. The format is told from the content, not from the name."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from octfl.data.readers.frame import Frame, Refused, Skipped
from octfl.data.readers.images import read_image
from octfl.errors import InputError

_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SCAN_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".dcm", ".dicom"}
_VENDOR_FORMATS = {".vol": "Heidelberg", ".e2e": "Heidelberg", ".fda": "Topcon", ".fds": "Topcon", ".img": "Zeiss"}


def _reader(path: Path) -> Callable[[Path], Iterator[Frame]]:
    with path.open("rb") as file:
        head = file.read(132)
    suffix = path.suffix.lower()
    if head[128:] == b"DICM" or head.startswith((b"\x02\0\0\0", b"\x08\0")):
        from octfl.data.readers.dicom import read_dicom  # pydicom is slow to import

        return read_dicom
    if head.startswith(_IMAGE_SIGNATURES) or (head.startswith(b"BM") and head[6:10] == bytes(4)):
        return read_image
    if suffix in _VENDOR_FORMATS:
        raise Refused(f"octfl cannot read {_VENDOR_FORMATS[suffix]} {suffix} files; export DICOM or images")
    if suffix in _SCAN_SUFFIXES:
        raise Refused(f"it is {'not an image, despite its name' if head else 'empty'}; export it again")
    raise Skipped("not an image")


def read_frames(path: Path) -> Iterator[Frame]:
    """Decode a file frame by frame.

    Raises:
        Skipped: The file is not a B-scan.
        Refused: The file is damaged or cannot be read.
    """
    try:
        yield from _reader(path)(path)
    except (Skipped, Refused):
        raise
    except Exception as error:  # decoders raise almost anything on damaged input
        cause = type(error).__name__
        raise Refused(f"it is damaged, cut off or cannot be decoded ({cause}); export it again") from error


def original_frame(folder: Path, file: str, frame: int) -> np.ndarray:
    """Shape (H, W), float32 from 0 to 1. The B-scan of a `Scan`'s `file` and `frame`, before any preparation."""
    try:
        found = next(islice(read_frames(folder / file), frame - 1, None), None) if frame > 0 else None
    except (Skipped, Refused) as error:
        raise InputError(f"Cannot read {folder / file}: {error}.") from None
    if found is None:
        raise InputError(f"{folder / file} has no frame {frame}. Restore the file.")
    return found.scaled()
