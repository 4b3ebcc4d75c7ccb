"""The cells of a CSV or `.xlsx` file as text, row by row, however it was saved. Failures are `ValueError`s."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from octfl.common.text import decoded, plain_cell
from octfl.data.labels.workbook_limits import check_workbook

MAX_BYTES = 256 * 2**20
MAX_COLUMNS = 1024
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_END = "\ud800"  # no decoded text holds this, so only an unclosed quotation can swallow it
_UTF_16_LETTERS = re.compile(r"[A-Za-z]\0[A-Za-z]\0")
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"')


@dataclass(frozen=True)
class Sheet:
    """One way to see the file as rows: a sheet of a workbook, or a text cut at one separator."""

    description: str
    rows: Callable[[], Iterator[list[str]]]
    name: str | None = None
    hidden: bool = False
    separator: str = ","


def tidy(cell: str) -> str:
    """Reduce a cell to what a reader of the table sees."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return plain_cell(cell.replace("\0", "").strip())  # databases pad text with NUL


def cell_at(row: list[str], position: int) -> str:
    """Return a row's tidied cell, which is blank beyond the row's end."""
    return tidy(row[position]) if position < len(row) else ""


def _text_rows(text: str, separator: str) -> Iterator[list[str]]:
    lines = io.StringIO(text.rstrip("\r\n") + f"\n{_END}", newline="")
    number = 0
    try:
        for number, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1):
            if row == [_END]:
                return
            if row and _END in row[-1]:
                raise ValueError(f"row {number} has a quotation mark that is never closed")
            yield row
    except csv.Error:
        raise ValueError(
            f"row {number + 1} has a cell past the limit of {csv.field_size_limit():,} characters, or a "
            "quotation mark that is never closed"
        ) from None


def _text_sheets(raw: bytes) -> list[Sheet]:
    text, encoding = decoded(raw, "windows-1252")
    text = text.lstrip("\ufeff").rstrip("\0\x1a")
    if _UTF_16_LETTERS.search(text[:1000]):
        raise ValueError("it seems to be UTF-16 without a byte order mark")
    return [
        Sheet(f"{encoding}, {name}", partial(_text_rows, text, separator), separator=separator)
        for separator, name in _SEPARATORS.items()
    ]


def _cell_text(cell: Any) -> str:
    """Return a cell's text as the spreadsheet shows it: 7 and not 7.0, and 007 if its format adds the zeros."""
    value = cell.value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if type(value) is int and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else str(value)


def _merged_down(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Find, by first row, the column and last row of each cell merged downwards. Read-only sheets omit them."""
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:  # openpyxl has no public way to read a sheet's XML
        tail = b""
        while piece := source.read(2**20):
            for cells in _MERGED.findall(tail + piece):
                column, top, _, bottom = range_boundaries(cells.decode())
                merged.setdefault(top, []).append((column - 1, bottom))
            tail = piece[-64:]
    return merged


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()
    merged = _merged_down(sheet)
    open_merges: dict[int, tuple[str, int]] = {}  # the text and last row of each, by column
    for number, cells in enumerate(sheet.iter_rows(), 1):
        row = [_cell_text(cell) for cell in cells[:MAX_COLUMNS]]
        for column, (text, last_row) in list(open_merges.items()):
            if last_row < number:
                del open_merges[column]
            else:
                row += [""] * (column + 1 - len(row))
                row[column] = text
        for column, last_row in merged.get(number, []):
            if column < len(row):
                open_merges[column] = row[column], last_row
        yield row


def _workbook_sheets(raw: bytes) -> list[Sheet]:
    import openpyxl  # slow to import

    archive = zipfile.ZipFile(io.BytesIO(raw))
    check_workbook(archive, len(raw))
    if not any(name.startswith("xl/") and name.endswith(".xml") for name in archive.namelist()):
        raise ValueError("it is an archive or a spreadsheet of another kind than .xlsx")
    sheets = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True).worksheets
    return [
        Sheet(f"sheet '{sheet.title}'", partial(_sheet_rows, sheet), sheet.title, hidden=sheet.sheet_state != "visible")
        for sheet in sheets
    ]


def open_sheets(path: Path) -> list[Sheet]:
    """Open the file in each way that it can be seen as rows. Its content decides, not its name."""
    with path.open("rb") as file:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
        raw = file.read(MAX_BYTES)
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is an old .xls workbook, or one locked with a password")
    return _workbook_sheets(raw) if raw.startswith(b"PK\3\4") else _text_sheets(raw)
