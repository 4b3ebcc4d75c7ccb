"""Writing cells into a new workbook, or into a copy of one that keeps both its formulas and their stored values."""

import io
import re
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

from octfl.common.errors import InputError
from octfl.data.labels.workbook_limits import check_ranges

Cells = Mapping[tuple[int, int], str]
"""Texts by row number from 1 and column from 0."""
# A formula's cell as openpyxl writes it: its attributes, its address, and the formula
_FORMULA_CELL = re.compile(r'<c( r="([A-Z]+[0-9]+)"[^<>]*)>(<f\b[^<>]*(?:/>|>[^<>]*</f>))<v\s*(?:/>|></v>)</c>')


def _write_texts(sheet: Any, cells: Cells) -> None:
    """Write cells as text, so that none becomes a formula or a date."""
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE  # slow to import

    for merged in list(sheet.merged_cells.ranges):
        if any((number, column - 1) in cells for number, column in merged.cells):
            sheet.unmerge_cells(merged.coord)
    for (number, place), text in cells.items():
        cell = sheet.cell(number, place + 1)
        cell.value = ILLEGAL_CHARACTERS_RE.sub(" ", text) or None
        if text:
            cell.data_type = "s"
            cell.number_format = "@"


def _saved(book: Any) -> bytes:
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def new_workbook(cells: Cells) -> bytes:
    """Make a workbook of one sheet."""
    import openpyxl

    book = openpyxl.Workbook()
    _write_texts(book.active, cells)
    return _saved(book)


def _as_stored(cell: Any, epoch: Any) -> tuple[str, str]:
    """Give the type and the text under which a file stores a formula's value."""
    from openpyxl.utils.datetime import to_excel

    value = cell.value
    if isinstance(value, str):
        return "e" if cell.data_type == "e" else "str", escape(value)
    if isinstance(value, bool):
        return "b", str(int(value))
    return "n", repr(to_excel(value, epoch) if isinstance(value, date | time | timedelta) else value)


def _with_values(xml: str, values: Any) -> str:
    """Put back into a sheet's XML what its formulas last gave. `values` is that sheet as read without formulas."""

    def restored(formula_cell: re.Match[str]) -> str:
        attributes, address, formula = formula_cell.groups()
        if values[address].value is None:
            return formula_cell[0]
        kind, text = _as_stored(values[address], values.parent.epoch)
        return f'<c{attributes} t="{kind}">{formula}<v>{text}</v></c>'

    return _FORMULA_CELL.sub(restored, xml)


def _parts(book: Any, raw: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the parts of the saved workbook. openpyxl keeps a formula or its value, never both."""
    import openpyxl

    saved = ZipFile(io.BytesIO(_saved(book)))
    titles = {sheet.path.lstrip("/"): sheet.title for sheet in book.worksheets}
    values = None
    for name in saved.namelist():
        content = saved.read(name)
        if name in titles and b"<f" in content:
            values = values or openpyxl.load_workbook(io.BytesIO(raw), data_only=True)
            content = _with_values(content.decode(), values[titles[name]]).encode()
        yield name, content


def copy_of_workbook(source: Path, sheet: str, cells: Cells) -> bytes:
    """Copy a workbook, with `cells` written into one sheet."""
    import openpyxl

    raw = source.read_bytes()
    try:
        check_ranges(ZipFile(io.BytesIO(raw)))
    except ValueError as error:
        raise InputError(f"Cannot copy {source}: {error}. Unmerge those cells, or export to a .csv file.") from None
    book = openpyxl.load_workbook(io.BytesIO(raw))
    _write_texts(book[sheet], cells)
    out = io.BytesIO()
    with ZipFile(out, "w", ZIP_DEFLATED) as copy:
        for name, content in _parts(book, raw):
            copy.writestr(name, content)
    return out.getvalue()
