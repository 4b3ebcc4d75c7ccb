"""Decoding a DICOM file's pixel data frame by frame, once each frame is seen to be what the header says."""

import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import as_pixel_options, get_decoder
from pydicom.pixels.utils import get_expected_length

from octfl.data.readers.findings import DAMAGED, Refused, in_frame

_UNCOMPRESSED = "export it uncompressed"
_CODESTREAM = b"\xff\x4f\xff\x51"
_JP2 = b"\0\0\0\x0cjP  "
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


def _plugin(syntax: uid.UID, bits: int) -> str:
    """Choose a decoder. One fixed order keeps lossy pixels the same everywhere, and never picks a GPL one."""
    if syntax == uid.JPEGExtended12Bit and bits > 8:
        raise Refused(f"no permissively licensed decoder reads {syntax.name} at {bits} bits; {_UNCOMPRESSED}")
    try:
        available = get_decoder(syntax).available_plugins
    except NotImplementedError:
        raise Refused(f"octfl cannot decode the transfer syntax {syntax.name}; {_UNCOMPRESSED}") from None
    openjpeg = ["pylibjpeg"] if syntax in uid.JPEG2000TransferSyntaxes else []
    for name in (*openjpeg, "pyjpegls", "pydicom", "pillow", "gdcm"):
        if name in available:
            return name
    raise Refused(f"no decoder is installed for {syntax.name}; install octfl's dependencies, or {_UNCOMPRESSED}")


def _jpeg_header(frame: bytes) -> tuple[int, int, int]:
    """Read a JPEG frame's bit depth, rows and columns from its start-of-frame segment."""
    offset = len(_START_OF_IMAGE)
    while frame[offset] == 0xFF and frame[offset + 1] not in _START_OF_FRAME:
        is_fill_byte = frame[offset + 1] == 0xFF
        segment_length = int.from_bytes(frame[offset + 2 : offset + 4])
        offset += 1 if is_fill_byte else 2 + segment_length
    return struct.unpack_from(">BHH", frame, offset + 4)


def _jpeg2000_header(frame: bytes) -> tuple[int, int, int]:
    """Read a JPEG 2000 frame's bit depth, rows and columns from its SIZ segment."""
    if not frame.startswith((_CODESTREAM, _JP2)) or _CODESTREAM not in frame:
        raise Refused(
            "its frames are labelled JPEG 2000 but are not, as in scrambled Zeiss Cirrus exports; "
            "make a standard DICOM export in the vendor's software"
        )
    right, bottom, left, top, depth = struct.unpack_from(">4I18xB", frame, frame.index(_CODESTREAM) + 8)
    return (depth & 0x7F) + 1, bottom - top, right - left


def _check_frame(frame: bytes, syntax: uid.UID, options: dict[str, Any]) -> None:
    """Refuse a frame that is cut off, or not of the declared shape and depth.

    Decoders allocate what a frame's own header asks for, and some fill a cut-off frame with zeros.
    """
    if syntax == uid.RLELossless:
        return
    if frame.startswith((_START_OF_IMAGE, _CODESTREAM, _JP2)) and frame.rfind(_END_OF_IMAGE) < 0:
        raise Refused(DAMAGED)
    read_header = _jpeg2000_header if syntax in uid.JPEG2000TransferSyntaxes else _jpeg_header
    bits, rows, columns = read_header(frame)
    if (rows, columns) != (options["rows"], options["columns"]):
        raise Refused("it has another size than its header declares; export it again")
    if bits < options["bits_stored"]:
        raise Refused(
            f"its pixels are compressed at {bits} bits but declared as {options['bits_stored']} bits, so their "
            f"brightness is unknown; {_UNCOMPRESSED}"
        )


def _compressed_frames(
    source: BinaryIO, syntax: uid.UID, options: dict[str, Any], count: int, first: int
) -> Iterator[np.ndarray]:
    plugin = _plugin(syntax, options["bits_stored"])
    frames = generate_frames(source, number_of_frames=count, extended_offsets=options.pop("extended_offsets", None))
    single_frame: dict[str, Any] = options | {"number_of_frames": 1, "decoding_plugin": plugin}
    number = 0
    for number, frame in enumerate(frames, 1):
        if number > count:
            break
        if number >= first:
            with in_frame(number):
                _check_frame(frame, syntax, options)
                pixels, _ = get_decoder(syntax).as_array(encapsulate([frame]), **single_frame)
            yield pixels
    if number != count:
        raise Refused(f"it does not hold the {count} frames that it declares; export it again")


def _check_length(source: BinaryIO, element: Any, expected: int, count: int) -> None:
    """Refuse uncompressed pixel data that is short of its frames, or has anything but zeros after them."""
    start = element.value_tell
    length = min(element.length, source.seek(0, io.SEEK_END) - start)
    mismatch = f"does not fit the {count} frames it declares; export it again"
    if length < expected:
        raise Refused(f"its pixel data is cut off at frame {length * count // expected + 1}, or {mismatch}")
    end_of_frames = source.seek(start + expected + expected % 2)  # values are padded to an even length
    end = start + length
    for offset in range(end_of_frames, end, 2**20):
        if source.read(min(2**20, end - offset)).strip(b"\0"):
            raise Refused(f"its pixel data {mismatch}")


def stored_frames(file: BinaryIO, dataset: Dataset, count: int, first: int) -> Iterator[np.ndarray]:
    """Yield the stored values of frames `first` to `count`, (H, W) or (H, W, 3). `dataset` was read from `file`."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_transfer_syntax:
        raise Refused(f"its transfer syntax {syntax} is private or unknown; {_UNCOMPRESSED}")
    element: Any = dataset.get_item("PixelData", keep_deferred=True)
    source: Any = dataset.buffer if syntax.is_deflated else file
    options = as_pixel_options(dataset, pixel_keyword="PixelData", pixel_vr=element.VR or "OW")
    if syntax.is_compressed:
        source.seek(element.value_tell)
        yield from _compressed_frames(source, syntax, options, count, first)
        return
    _check_length(source, element, get_expected_length(dataset), count)
    for index in range(first - 1, count):
        source.seek(element.value_tell)
        yield get_decoder(syntax).as_array(source, index=index, **options)[0]
