"""DICOM ophthalmic tomography."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import get_decoder, iter_pixels

from octfl.data.readers.frame import Frame, Refused, Skipped, check_size, to_grey

_PLACEHOLDER_IDS = {"", "anon", "anonymous", "anonymized", "anonymised", "unknown"}


def _open(path: Path) -> pydicom.Dataset:
    dataset = pydicom.dcmread(path, force=True, defer_size="1 MB")
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if not kind:
        raise Refused("it has no DICOM SOP class, so it may be cut off; export it again")
    if kind != uid.OphthalmicTomographyImageStorage:
        raise Skipped(f"DICOM {kind.name}, not Ophthalmic Tomography")
    if not all(name in dataset for name in ("Rows", "Columns", "PixelData")):
        raise Refused("it has no pixel data, so it may be cut off; export it again")
    if dataset.get("BurnedInAnnotation") == "YES":
        raise Refused("it says that text is burned into its pixels; export it without annotations")
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _require_decoder(syntax: uid.UID) -> None:
    try:
        available = get_decoder(syntax).is_available
    except NotImplementedError:
        available = False
    if not available:
        raise Refused(f"no decoder is installed for {syntax.name}; export it uncompressed")


def read_dicom(path: Path) -> Iterator[Frame]:
    """The frames of a volume in stored order, scaled by the bits stored, with MONOCHROME1 inverted."""
    dataset = _open(path)
    check_size(dataset.Rows, dataset.Columns, int(dataset.get("NumberOfFrames") or 1))
    _require_decoder(dataset.file_meta.TransferSyntaxUID)
    if dataset.BitsStored > 16 or dataset.PhotometricInterpretation == "PALETTE COLOR":
        raise Refused("its pixels are not grey values of up to 16 bits; export it as MONOCHROME2")
    white = 2**dataset.BitsStored - 1
    patient = str(dataset.get("PatientID") or "").strip()
    for values in iter_pixels(dataset):
        pixels, warning = to_grey(values) if values.ndim == 3 else (values, None)
        if dataset.PixelRepresentation == 1:
            pixels = pixels.astype(np.int32) + (white + 1) // 2
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            pixels = white - pixels
        yield Frame(
            pixels.astype(np.uint8 if white < 256 else np.uint16),
            white,
            uid=str(dataset.get("SOPInstanceUID") or "") or None,
            patient=None if patient.lower() in _PLACEHOLDER_IDS else patient,
            warning=warning,
        )
