"""Decoding one file into B-scans. The format is told from the content, not from the name."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from octfl.common.errors import InputError
from octfl.data.readers.brightness import at_full_brightness
from octfl.data.readers.findings import NotLoaded, Skipped, refusing_on_failure
from octfl.data.readers.formats import Format, recognise
from octfl.data.readers.frame import Crop, DecodeOptions, Frame, check_expansion
from octfl.data.readers.heidelberg import read_e2e, read_vol
from octfl.data.readers.images import read_image
from octfl.data.readers.medmnist import read_octmnist

_Reader = Callable[[Path, DecodeOptions], Iterator[Frame]]
_READERS = {Format.IMAGE: read_image, Format.VOL: read_vol, Format.E2E: read_e2e, Format.OCTMNIST: read_octmnist}


def _reader(kind: Format) -> _Reader:
    if kind is Format.DICOM:
        from octfl.data.readers.dicom import read_dicom  # pydicom and its decoders are slow to import

        return read_dicom
    if kind is Format.HEYEX_XML:
        raise Skipped("a list of pictures")
    return _READERS[kind]


def _within_limit(read: _Reader, path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Stop reading a small file once it has given more pixels than it could hold of scans."""
    size = path.stat().st_size
    pixels = 0
    for frame in read(path, options):
        pixels += frame.pixels.size
        check_expansion(pixels, size)
        yield frame


def read_frames(path: Path, options: DecodeOptions | None = None) -> Iterator[Frame]:
    """Decode a file frame by frame.

    Raises:
        Skipped: The file is not a B-scan.
        Refused: The file is damaged or cannot be read.
    """
    with refusing_on_failure():
        read = partial(_within_limit, _reader(recognise(path)))
        options = options or DecodeOptions()
        yield from at_full_brightness(read(path, options), partial(read, path, options._replace(first=1)))


def loaded_frames(folder: Path, file: str, crop: Crop | None, first: int = 1) -> Iterator[Frame]:
    """Decode the frames of a file that an inventory has loaded. The site's options have admitted it already."""
    options = DecodeOptions(crop and crop.of(file), burned_in=True, secondary_captures=True, first=first)
    try:
        yield from read_frames(folder / file, options)
    except NotLoaded as error:
        raise InputError(f"Cannot read {folder / file}: {error}.") from None


def original_frame(folder: Path, file: str, frame: int, crop: Crop | None = None) -> Frame:
    """Decode a `Scan`'s pixels, after the site's crop and before any preparation."""
    found = next(loaded_frames(folder, file, crop, frame), None) if frame > 0 else None
    if found is None:
        raise InputError(f"{folder / file} has no frame {frame}. Restore the file.")
    return found
