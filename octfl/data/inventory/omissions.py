"""Saying what was left out although it could hold scans or labels."""

from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.text import some
from octfl.data.labels.table import NoHeader, read_table
from octfl.data.options import Unsettled
from octfl.data.readers.findings import FileKind
from octfl.data.records import Inventory

_OR_SKIP = "If not, list them under 'skip_files' in the reading options."
_EXPORT = "If they do, export those as DICOM of the class Ophthalmic Tomography, or as PNG or TIFF."
_MAY_HOLD_SCANS = {
    FileKind.ARCHIVE: ("archives", "If they do, unpack them."),
    FileKind.SECONDARY_CAPTURE: ("DICOM secondary captures", "If they are B-scans, set 'load_secondary_captures'."),
    FileKind.PRIVATE_DICOM: ("DICOM objects of a maker's own", _EXPORT),
    FileKind.RAW_DICOM: ("DICOM objects of raw data", _EXPORT),
    FileKind.UNKNOWN_DATA: ("files of unknown kinds", _EXPORT),
}
_MAX_TABLES_TRIED = 5


def _has_usual_headers(path: Path) -> bool:
    try:
        read_table(path)
    except NoHeader:
        return False
    except Unsettled:  # it is about a cell, which an option or the data dictionary may explain
        return True
    except InputError:
        return False
    return True


def _likeliest_table(folder: Path, tables: list[str]) -> str | None:
    """Choose the first table with the usual headers, or else the first. A data dictionary is never chosen."""
    readable = [file for file in tables if file.lower().endswith((".csv", ".tsv", ".txt", ".xlsx"))]
    candidates = [file for file in readable if "dictionary" not in file.lower()][:_MAX_TABLES_TRIED]
    for file in candidates:
        if _has_usual_headers(folder / file):
            return file
    return candidates[0] if candidates else None


def _files_of_kind(inventory: Inventory, kind: FileKind) -> list[str]:
    return [item.file for item in inventory.left_out if item.kind is kind]


def report_omissions(inventory: Inventory, *, labelled: bool) -> None:
    """Make a problem of each kind of skipped file that could hold scans or, if they are wanted, labels."""
    for kind, (noun, remedy) in _MAY_HOLD_SCANS.items():
        files = _files_of_kind(inventory, kind)
        if files:
            text = f"These {noun} are not read, and could hold scans: {some(files)}. {remedy} {_OR_SKIP}"
            inventory.add_problem(text, skip_files=files)
    tables = _files_of_kind(inventory, FileKind.TABLE)
    if labelled and tables:
        text = (
            f"The labels are not taken from {some(tables)}. If they should be, name the table with --labels or "
            f"'labels', or give the folder that holds it. {_OR_SKIP}"
        )
        likeliest = None if inventory.table else _likeliest_table(inventory.folder, tables)
        if likeliest:
            inventory.add_problem(text, labels=likeliest)
        else:
            inventory.add_problem(text, skip_files=tables)
