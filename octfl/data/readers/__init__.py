"""Decoding one file into B-scans. The format is told from the content, not from the name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from octfl.common.errors import InputError
from octfl.data.readers.formats import Format, recognise
from octfl.data.readers.frame import Crop, DecodeOptions, Frame, Refused, Skipped
from octfl.data.readers.heidelberg import read_e2e, read_vol
from octfl.data.readers.images import read_image
from octfl.data.readers.medmnist import read_octmnist


def _reader(kind: Format) -> Callable[[Path, DecodeOptions], Iterator[Frame]]:
    if kind is Format.DICOM:
        from octfl.data.readers.dicom import read_dicom  # pydicom and its decoders are slow to import

        return read_dicom
    if kind is Format.HEYEX_XML:
        raise Skipped("a list of pictures")
    return {Format.IMAGE: read_image, Format.VOL: read_vol, Format.E2E: read_e2e, Format.OCTMNIST: read_octmnist}[kind]


@contextmanager
def refusing_on_failure() -> Iterator[None]:
    """Turn any error of a decoder into `Refused`. Its words can quote a patient's details, and are dropped."""
    try:
        yield
    except (Skipped, Refused):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise Refused(f"{error.strerror}; check the file and its permissions") from error
        cause = type(error).__name__
        raise Refused(f"it is damaged, cut off or cannot be decoded ({cause}); export it again") from error


def read_frames(path: Path, options: DecodeOptions | None = None) -> Iterator[Frame]:
    """Decode a file frame by frame.

    Raises:
        Skipped: The file is not a B-scan.
        Refused: The file is damaged or cannot be read.
    """
    with refusing_on_failure():
        yield from _reader(recognise(path))(path, options or DecodeOptions())


def loaded_frames(folder: Path, file: str, crop: Crop | None, first: int = 1) -> Iterator[Frame]:
    """Decode the frames of a file that an inventory has loaded, and so has admitted already."""
    options = DecodeOptions(crop and crop.of(file), burned_in=True, secondary_captures=True, first=first)
    try:
        yield from read_frames(folder / file, options)
    except (Skipped, Refused) as error:
        raise InputError(f"Cannot read {folder / file}: {error}.") from None


def original_frame(folder: Path, file: str, frame: int, crop: Crop | None = None) -> Frame:
    """Decode a `Scan`'s pixels, after the site's crop and before any preparation."""
    found = next(loaded_frames(folder, file, crop, frame), None) if frame > 0 else None
    if found is None:
        raise InputError(f"{folder / file} has no frame {frame}. Restore the file.")
    return found
