"""DICOM: which objects are B-scans, and their frames."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import apply_color_lut

from octfl.data.readers.dicom_metadata import frame_metadata
from octfl.data.readers.dicom_pixels import stored_frames
from octfl.data.readers.findings import FileKind, Refused, Skipped
from octfl.data.readers.frame import DecodeOptions, Frame, check_size
from octfl.data.readers.pictures import grey_scan

MAX_INFLATED = 2**30
_SECONDARY_CAPTURES = {f"{uid.SecondaryCaptureImageStorage}{suffix}" for suffix in ("", ".1", ".2", ".3", ".4")}
_OTHER_MODALITIES = {  # converters write these under the class of B-scans too
    "OP": "a photograph",
    "XC": "a photograph",
    "OPM": "a map",
    "OPTENF": "an en-face image",
    "OPTBSV": "an angiography volume",
    "SEG": "a segmentation",
}
_SYNTAXES = {  # by whether the file is implicit and little-endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def _check_inflated_size(file: BinaryIO) -> None:
    """Refuse a deflated file that is too large. pydicom inflates it all at once, so it is measured in pieces first."""
    read_preamble(file, force=True)
    file_meta = read_dataset(
        file, is_implicit_VR=False, is_little_endian=True, stop_when=lambda tag, *_: tag.group != 2
    )
    if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        size = 0
        while piece := file.read(2**14):
            size += len(inflater.decompress(piece))
            if size > MAX_INFLATED:
                raise Refused(f"it unpacks past the limit of {MAX_INFLATED >> 20} MiB; export it uncompressed")
    file.seek(0)


def _sop_class(dataset: Dataset) -> uid.UID:
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if not sop_class:
        raise Refused("it has no DICOM SOP class, so it is damaged or cut off; export it again")
    return sop_class


def _has_burned_in_text(dataset: Dataset) -> bool:
    return str(dataset.get("BurnedInAnnotation") or "").strip().upper() == "YES"


def _why_not_a_bscan(sop_class: uid.UID, dataset: Dataset) -> Skipped | Refused:
    if sop_class == uid.MediaStorageDirectoryStorage:
        return Skipped("a DICOMDIR, which is an index and no image")
    if sop_class in _SECONDARY_CAPTURES:
        reason = "a DICOM secondary capture, often a report; if it is a B-scan, set 'load_secondary_captures'"
        return Skipped(reason, FileKind.SECONDARY_CAPTURE)
    if uid.OphthalmicTomographyImageStorage.startswith(sop_class) and "PixelData" not in dataset:
        return Refused("it ends within its DICOM header; export it again")
    if sop_class.is_private:
        return Skipped("DICOM of a private class", FileKind.PRIVATE_DICOM)
    kind = FileKind.RAW_DICOM if sop_class == uid.RawDataStorage else None
    return Skipped(f"DICOM {sop_class.name.removesuffix(' Storage')}", kind)


def _require_loadable(dataset: Dataset, options: DecodeOptions) -> None:
    """Raise `Skipped` or `Refused` unless the object holds B-scans that the options allow."""
    sop_class = _sop_class(dataset)
    is_allowed_capture = options.secondary_captures and sop_class in _SECONDARY_CAPTURES
    if sop_class != uid.OphthalmicTomographyImageStorage and not is_allowed_capture:
        raise _why_not_a_bscan(sop_class, dataset)
    modality = str(dataset.get("Modality")).strip().upper()
    if modality in _OTHER_MODALITIES and not is_allowed_capture:
        raise Skipped(f"DICOM of the modality {modality}, which is {_OTHER_MODALITIES[modality]} and no B-scan")
    if not all(name in dataset for name in ("Rows", "Columns", "PixelData")):
        raise Refused("it has no pixel data, so it may be cut off; export it again")
    if _has_burned_in_text(dataset) and not options.burned_in:
        raise Refused("it says that text is burned into its pixels; export it without, or set 'load_burned_in'")


def _unsigned(values: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, int]:
    """Convert to unsigned grey or RGB values with tissue bright, and give the value of white."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, dataset)[..., :3]
        return colours, int(np.iinfo(colours.dtype).max)
    white = 2**dataset.BitsStored - 1
    if dataset.PixelRepresentation == 1:
        values = values.astype(np.int32) + (white + 1) // 2
    if values.min() < 0 or values.max() > white:
        raise Refused(f"its values exceed the {dataset.BitsStored} bits that it declares; export it again")
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = white - values
    return values.astype(np.uint8 if white < 256 else np.uint16), white


def read_dicom(path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Read a volume's frames in stored order, scaled by the bits stored, with MONOCHROME1 inverted."""
    with path.open("rb") as file:
        _check_inflated_size(file)
        dataset = pydicom.dcmread(file, force=True, defer_size=1024)
        _require_loadable(dataset, options)
        is_screenshot = _has_burned_in_text(dataset) or _sop_class(dataset) in _SECONDARY_CAPTURES
        if "TransferSyntaxUID" not in dataset.file_meta:
            implicit, little = dataset.original_encoding
            dataset.file_meta.TransferSyntaxUID = _SYNTAXES[bool(implicit), bool(little)]
        count = int(dataset.get("NumberOfFrames") or 1)
        check_size(dataset.Rows, dataset.Columns, count)
        if dataset.BitsStored > 16:
            raise Refused("its pixels have more than 16 bits; export it at 8 or 16")
        for index, stored in enumerate(stored_frames(file, dataset, count, options.first), options.first - 1):
            pixels, white = _unsigned(stored, dataset)
            flaw = None
            if is_screenshot or pixels.ndim == 3:
                pixels, flaw = grey_scan(pixels, white, options.crop if is_screenshot else None)
            yield Frame(pixels, white, frame_metadata(dataset, index, len(pixels)), flaw)
