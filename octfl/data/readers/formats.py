"""Telling a file's format from its first bytes, and naming the formats that octfl cannot read."""

import re
from enum import Enum, auto
from pathlib import Path

from octfl.data.readers.findings import FileKind, Refused, Skipped


class Format(Enum):
    """A file format that octfl reads."""

    IMAGE = auto()
    DICOM = auto()
    VOL = auto()
    E2E = auto()
    HEYEX_XML = auto()
    OCTMNIST = auto()


_SIGNATURES = {
    Format.DICOM: re.compile(rb"(.{128})?DICM|\x02\0[\0\x01\x02]\0|\x08\0.\0|\0\x08\0.[A-Z]{2}", re.DOTALL),
    Format.IMAGE: re.compile(rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|BM.{4}\0{4}", re.DOTALL),
    Format.VOL: re.compile(rb"HSF-OCT|ep-v\d"),
    Format.E2E: re.compile(rb"CMDb"),
    Format.HEYEX_XML: re.compile(rb"[^A-Za-z]{0,8}(<.*)?<\0?H\0?E\0?D\0?X", re.DOTALL),
}
_UNSUPPORTED_SIGNATURES = {
    re.compile(rb"FOCTFDA"): ".fda",
    re.compile(rb"FOCTFDS"): ".fds",
    re.compile(rb"GIF8[79]a"): ".gif",
    re.compile(rb"RIFF.{4}WEBP", re.DOTALL): ".webp",
    re.compile(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"): ".jp2",
}
_UNSUPPORTED = {
    ".fda": "Topcon .fda",
    ".fds": "Topcon .fds",
    ".img": "headerless Zeiss .img",
    ".oct": "Optovue or Bioptigen .oct",
    ".sdb": "Heidelberg database (.sdb)",
    ".nii": "NIfTI",
    ".nii.gz": "NIfTI",
    ".mhd": "MetaImage",
    ".mha": "MetaImage",
    ".nrrd": "NRRD",
    ".mat": "MATLAB",
    ".npy": "NumPy",
    ".npz": "NumPy",
    ".avi": "video",
    ".mp4": "video",
    ".gif": "GIF",
    ".webp": "WebP",
    ".jp2": "bare JPEG 2000",
    ".h5": "HDF5",
    ".hdf5": "HDF5",
    ".heic": "HEIF",
    ".pgm": "Netpbm",
    ".ppm": "Netpbm",
}
_SCAN_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".dcm", ".dicom", ".vol", ".e2e"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".json", ".jsonl"}
_TABLE_SUFFIXES |= {".parquet", ".feather", ".arrow", ".sav", ".dta", ".sas7bdat", ".rds", ".rdata", ".pkl", ".pickle"}
_TABLE_SUFFIXES |= {".mdb", ".accdb", ".db", ".sqlite"}
_ARCHIVE_SUFFIXES = {".zip", ".7z", ".rar", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".iso"}
_DOCUMENT_SUFFIXES = {".doc", ".docx", ".odt", ".ppt", ".pptx", ".exe", ".dll"}
_ARCHIVE_SIGNATURE = re.compile(rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!|BZh|\xfd7zXZ|.{257}ustar", re.DOTALL)
_NAMED_AS_LABELS = re.compile("label|grad|diagnos|annot|truth|metadata")
_FILE_NAME_AND_CELL = re.compile(rb"\.(?:png|jpe?g|tiff?|bmp|dcm)[\"']?[ \t,;:|]+[\"']?\w", re.IGNORECASE)
_MIN_SCAN_BYTES = 2**14


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def _why_skipped(path: Path, head: bytes) -> Skipped:
    """Say what a file that is no scan is instead: by its suffix, or else by its name and first bytes."""
    archive = Skipped("an archive; unpack it if it holds scans", FileKind.ARCHIVE)
    table = Skipped(
        "a table that is not in use; if it holds the labels, name it with --labels or 'labels'", FileKind.TABLE
    )
    suffix = path.suffix.lower()
    if suffix == ".pdf":
        return Skipped("a PDF")
    if suffix in _DOCUMENT_SUFFIXES:
        return Skipped("a document or program")
    if suffix in _TABLE_SUFFIXES:
        return table
    if suffix in _ARCHIVE_SUFFIXES or _ARCHIVE_SIGNATURE.match(head):
        return archive
    if _NAMED_AS_LABELS.search(path.name.lower()) or len(_FILE_NAME_AND_CELL.findall(head)) > 1:
        return table
    if b"\0" in head and path.stat().st_size >= _MIN_SCAN_BYTES:
        return Skipped("binary data of a kind that octfl does not know", FileKind.UNKNOWN_DATA)
    return Skipped("not an image")


def recognise(path: Path) -> Format:
    """Tell the file's format, or raise `Skipped` or `Refused`."""
    head = _head(path)
    for file_format, signature in _SIGNATURES.items():
        if signature.match(head):
            return file_format
    name = path.name.lower()
    suffix = ".nii.gz" if name.endswith(".nii.gz") else path.suffix.lower()
    if suffix == ".npz" and "octmnist" in name:  # only the name tells it from the other MedMNIST sets
        return Format.OCTMNIST
    for signature, true_suffix in _UNSUPPORTED_SIGNATURES.items():
        if signature.match(head):
            suffix = true_suffix
    if suffix in _UNSUPPORTED:
        raise Refused(f"octfl cannot read {_UNSUPPORTED[suffix]} files; export DICOM, PNG or TIFF")
    if suffix in _SCAN_SUFFIXES:
        fault = "not an image, despite its name" if head else "empty"
        raise Refused(f"it is {fault}; export it again")
    raise _why_skipped(path, head)


def may_crash(path: Path) -> bool:
    """Tell whether the file is JPEG-compressed DICOM. Some of those decoders end the process on a damaged frame."""
    try:
        return b"1.2.840.10008.1.2.4." in _head(path)
    except OSError:
        return False
