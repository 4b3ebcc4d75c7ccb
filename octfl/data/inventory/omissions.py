"""Saying what was left out although it could hold scans or labels."""

from collections import defaultdict
from contextlib import suppress

from octfl.common.errors import InputError
from octfl.common.text import some
from octfl.data.labels.table import NoHeader, read_table
from octfl.data.options import Unsettled
from octfl.data.readers.formats import ARCHIVE, PRIVATE_DICOM, RAW_DICOM, SECONDARY_CAPTURE, UNKNOWN_DATA, UNUSED_TABLE
from octfl.data.records import Inventory

_OR_SKIP = "If not, list them under 'skip_files' in the reading options."
_EXPORT = "If they do, export those as DICOM of the class Ophthalmic Tomography, or as PNG or TIFF."
_MAY_HOLD_SCANS = {
    ARCHIVE: ("archives", "If they do, unpack them."),
    SECONDARY_CAPTURE: ("DICOM secondary captures", "If they are B-scans, set 'load_secondary_captures'."),
    PRIVATE_DICOM: ("DICOM objects of a maker's own", _EXPORT),
    RAW_DICOM: ("DICOM objects of raw data", _EXPORT),
    UNKNOWN_DATA: ("files of unknown kinds", _EXPORT),
}
_MOST_TABLES_TRIED = 5


def _likeliest_table(inventory: Inventory, tables: list[str]) -> str | None:
    """Choose the first table with the usual headers, or else the first. A data dictionary is neither."""
    readable = [file for file in tables if file.lower().endswith((".csv", ".tsv", ".txt", ".xlsx"))]
    candidates = [file for file in readable if "dictionary" not in file.lower()][:_MOST_TABLES_TRIED]
    for file in candidates:
        with suppress(InputError):
            try:
                read_table(inventory.folder / file)
            except Unsettled as error:  # any other is about a cell, which an option or the dictionary may explain
                if isinstance(error, NoHeader):
                    continue
            return file
    return next(iter(candidates), None)


def report_omissions(inventory: Inventory, *, labelled: bool) -> None:
    """Make a problem of each kind of skipped file that could hold scans or, if they are wanted, labels."""
    files = defaultdict(list)
    for item in inventory.left_out:
        files[item.reason].append(item.file)
    for reason, (kind, remedy) in _MAY_HOLD_SCANS.items():
        if found := files[reason]:
            inventory.ask(
                f"These {kind} are not read, and could hold scans: {some(found)}. {remedy} {_OR_SKIP}", skip_files=found
            )
    if labelled and (tables := files[UNUSED_TABLE]):
        table = None if inventory.table else _likeliest_table(inventory, tables)
        inventory.ask(
            f"The labels are not taken from {some(tables)}. If they should be, name the table with --labels or "
            f"'labels', or give the folder that holds it. {_OR_SKIP}",
            **{"labels": table} if table else {"skip_files": tables},
        )
