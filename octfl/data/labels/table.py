"""Reading a label table: finding its header, and checking its rows. Every cell is text."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from octfl.common.errors import InputError
from octfl.common.text import fold, natural, shortened, some, suggest
from octfl.data.labels import redcap
from octfl.data.labels.dates import AmbiguousDate, read_dates
from octfl.data.labels.headers import Column, Header
from octfl.data.labels.sheets import Sheet, open_sheets, tidy
from octfl.data.labels.vocabulary import is_missing, may_be_missing
from octfl.data.options import Reading, Role, Unsettled
from octfl.data.readers.frame import patient_id, side_of

MAX_ROWS = 2_000_000
MAX_CELL = 1024
_HEADER_WITHIN = 50
Cells = dict[str, str]


@dataclass(frozen=True, slots=True)
class Row:
    """One row of the table. `number` is what a spreadsheet shows beside it. Without `file`, it is a patient's."""

    number: int
    file: str
    label: str | None
    patient: str | None
    frame: int | None
    eye: str | None
    split: str | None
    visit: str | None = None
    side: str | None = None
    """The eye of the label's column, in a table with one for each eye. Each of its rows is then two of these."""
    unknown_eye: str | None = None
    """The eye's cell, if it was not understood."""


class Table(NamedTuple):
    """A table's rows, a sentence on how it was read, its sheet and header, and the column in use for each role."""

    rows: list[Row]
    note: str
    sheet: Sheet
    top: int
    """The header's row number."""
    header: Header
    roles: dict[Role, Column]

    def cells(self) -> Iterator[tuple[int, list[str]]]:
        """Read the rows below the header again, whole, with their numbers."""
        return islice(enumerate(self.sheet.rows(), 1), self.top, None)


class NoHeader(Unsettled):
    """No row is a usable header. `likeliest` is the one that comes nearest, with no columns in use."""

    likeliest: Table | None = None


def _headers(sheet: Sheet, reading: Reading, fields: Mapping[str, redcap.Field]) -> Iterator[tuple[int, Header]]:
    for number, row in enumerate(islice(sheet.rows(), _HEADER_WITHIN), 1):
        yield number, Header(row, reading.columns, fields)


def _header_row(sheet: Sheet, reading: Reading, fields: Mapping[str, redcap.Field]) -> tuple[int, Header] | None:
    try:
        return next(((number, header) for number, header in _headers(sheet, reading, fields) if header.usable), None)
    except ValueError:  # of a quotation, which may be none under the right separator
        return None


def _no_header(path: Path, sheets: list[Sheet], reading: Reading, fields: Mapping[str, redcap.Field]) -> NoHeader:
    rows = [Table([], "", sheet, *row, {}) for sheet in sheets for row in _headers(sheet, reading, fields)]
    likeliest = max(rows, key=lambda t: (len(t.header.found), sum(map(bool, t.header.cells))), default=None)
    cells = [f"'{column.name[:40]}'" for column in likeliest.header.columns if column.name] if likeliest else []
    label, file, patient = (reading.columns.get(role) or role for role in ("label", "file", "patient"))
    boxes = [c for c in likeliest.header.columns if any(c.places.values())] if likeliest else []
    error = NoHeader(
        f"{path} has no header row with the column '{label}', and '{file}' or '{patient}'"
        f"{f'; the likeliest row is {some(cells, 12)}' if cells else ''}. Add or rename the headers, or name your own "
        "under 'columns' in the reading options."
        + "".join(
            f" The checkboxes {some([likeliest.header.cells[i] for i in box.places], 3)} are one field, '{box.name}'."
            for box in boxes[:3]
            if likeliest
        )
    )
    error.likeliest = likeliest
    return error


def _find_header(path: Path, reading: Reading, fields: Mapping[str, redcap.Field]) -> tuple[Sheet, int, Header]:
    sheets = open_sheets(path)
    if reading.sheet is not None and (names := [sheet.name for sheet in sheets if sheet.name]):
        sheets = [sheet for sheet in sheets if fold(sheet.name or "") == fold(reading.sheet)]
        if not sheets:
            raise InputError(f"{path} has no sheet '{reading.sheet}'. {suggest(reading.sheet, names)}")
    usable = [(sheet, *found) for sheet in sheets if (found := _header_row(sheet, reading, fields))]
    usable = [item for item in usable if not item[0].hidden] or usable
    usable = [item for item in usable if "label" in item[2].found.keys() - item[2].likely] or usable
    if not usable:
        raise _no_header(path, sheets, reading, fields)
    if len(usable) > 1 and usable[0][0].name:
        raise Unsettled(
            f"{path} has labels in {usable[0][0].form} and {usable[1][0].form}. Name one under 'sheet' in the reading "
            "options, or keep them in one sheet.",
            sheet=usable[0][0].name,
        )
    return usable[0]


def _roles(header: Header, path: Path) -> dict[Role, Column]:
    for role, name in header.chosen.items():
        if name and role not in header.found:
            raise InputError(f"{path} has no column '{name}'. {suggest(name, {c.name for c in header.columns} - {''})}")
    for role, (first, *others) in header.found.items():
        if others:
            raise Unsettled(
                f"{path}: both '{first.name}' and '{others[0].name}' could be the {role} column. Give the name "
                f"'{role}' to the right one alone, or name it under 'columns' in the reading options.",
                columns={role: first.name},
            )
    return {role: columns[0] for role, columns in header.found.items()}


def _cells(table: Table, reading: Reading, path: Path) -> dict[int, Cells]:
    """Read the cells that are in use, by row number and role. Codes that the site's options name stay codes."""
    header, found = table.header, {}
    columns: dict[str, Column] = {**table.roles, **header.by_eye}  # type: ignore[dict-item]
    if header.from_redcap:
        keys = {"record": header.record, "event": header.event, "instance": header.instance}
        columns |= {key: found[0] for key, found in keys.items() if found}
    labels = frozenset(map(fold, [*reading.spellings, *(reading.classes or [])]))
    kept = {role: frozenset(map(fold, reading.eyes)) if role == "eye" else labels for role in columns}
    places = [place for column in columns.values() for place in column.places]
    for number, row in table.cells():
        if number > MAX_ROWS:
            raise ValueError(f"it is past the limit of {MAX_ROWS:,} rows")
        if not table.sheet.name and any(cell.strip() for cell in row[len(header.cells) :]):
            raise InputError(
                f"{path}, row {number} has more cells than the header. Put text that holds the separator "
                "in double quotes."
            )
        cells = {role: column.cell(row, kept[role]) for role, column in columns.items()}
        if long := next((role for role, cell in cells.items() if len(cell) > MAX_CELL), None):
            raise InputError(
                f"{path}, row {number}: the cell under '{columns[long].name}' ('{shortened(cells[long], 30)}') is past "
                f"the limit of {MAX_CELL:,} characters. Shorten it, or move the text to another column."
            )
        if any(cells.values()) and not all(i < len(row) and tidy(row[i]) == header.cells[i] for i in places):
            found[number] = cells
    return found


def _is_blank(cell: str) -> bool:
    return cell in ("", "-") or is_missing(cell) or may_be_missing(cell)


def _visits(table: Table, cells: dict[int, Cells], reading: Reading, path: Path) -> dict[str, str]:
    """Read the dates of the visits. A column that was only likely to hold them loses that role if it does not."""
    given = {cell: n for n, row in reversed(cells.items()) if not _is_blank(cell := row.get("visit", ""))}
    try:
        return read_dates(reversed(given), reading.day_first)
    except ValueError as error:
        if "visit" in table.header.likely:
            del table.roles["visit"]
            return {}
        where = f"{path}, row {given[str(error)]}: the date '{shortened(str(error))}'"
        if isinstance(error, AmbiguousDate):
            message = f"{where} can be read in two ways. Set 'day_first' to true or false in the reading options."
            raise Unsettled(message, day_first=True) from None
        raise InputError(f"{where} cannot be read, or not as the others are. Write it as in 2024-03-31.") from None


def _sides(table: Table, cells: dict[int, Cells], reading: Reading) -> dict[str, str | None]:
    """Read each distinct eye as `R`, `L`, `B` or None. A column that was only likely to hold them must have no None."""
    given = {fold(code): eye for code, eye in reading.eyes.items()}
    distinct = {row.get("eye", "") for row in cells.values()}
    sides = {cell: side_of(given.get(fold(cell), cell)) if cell else "B" for cell in distinct}
    if "eye" in table.header.likely and None in sides.values():
        del table.roles["eye"]
        return dict.fromkeys(sides, "B")
    return sides


def eye_codes(codes: list[str]) -> dict[str, str]:
    """Guess the option `eyes` for codes that were not understood: the right eye usually comes first."""
    return dict(zip(sorted(codes, key=natural), ["OD", "OS", *["OU"] * len(codes)], strict=False))


def _whole_number(cell: str) -> int:
    """Parse a whole number from 1 however a spreadsheet wrote it, or return 0. `1.000` could be a thousand."""
    if not re.fullmatch(r"\d{1,9}([.,]0{1,2})?|\d([.,]\d+)?[eE]\+?0*\d", cell):
        return 0
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() else 0


def _rows(
    number: int, cells: Cells, sides: dict[str, str | None], visits: dict[str, str], table: Table, path: Path
) -> Iterator[Row]:
    file, frame, eye = cells.get("file", ""), cells.get("frame", ""), cells.get("eye", "")
    if (whole := _whole_number(frame) if frame else None) == 0:
        raise InputError(f"{path}, row {number}: the frame is '{frame}'. Give a whole number from 1, or none.")
    if frame and not file:
        raise InputError(f"{path}, row {number} gives a frame but no file. Add the file.")
    if not file and not sides[eye]:
        raise Unsettled(
            f"{path}, row {number}: the eye is '{eye}', in the column '{table.roles['eye'].name}'. Give OD or R, OS or "
            "L, or OU or none for both; or say what each code means under 'eyes' in the reading options.",
            eyes=eye_codes([cell for cell, side in sides.items() if not side]),
        )
    if "\n" in file or "\r" in file:
        raise InputError(f"{path}, row {number}: the file's name runs over several lines. Check its quotation marks.")
    own = sides[eye] if sides[eye] != "B" else None
    patient, visit = patient_id(cells.get("patient")), visits.get(cells.get("visit", ""))
    for side in list(table.header.by_eye) or [""]:
        if not (side and own) or side == own:
            label = " ".join(cells.get(side or "label", "").split()) or None
            unknown = None if sides[eye] or side else eye
            yield Row(
                number, file, label, patient, whole, side or own, cells.get("split"), visit, side or None, unknown
            )


def _read(path: Path, reading: Reading, fields: Mapping[str, redcap.Field]) -> Table:
    sheet, top, header = _find_header(path, reading, fields)
    table = Table([], "", sheet, top, header, _roles(header, path))
    cells = _cells(table, reading, path)
    if header.from_redcap:
        redcap.fill_from_other_forms(list(cells.values()))
        cells = {n: row for n, row in cells.items() if any(row.get(role) for role in ("file", "label", "R", "L"))}
    sides, visits = _sides(table, cells, reading), _visits(table, cells, reading, path)
    rows = [row for number, own in cells.items() for row in _rows(number, own, sides, visits, table, path)]
    named: dict[str, str] = {column.name: role for role, column in table.roles.items()}
    named |= {column.name: f"{'right' if eye == 'R' else 'left'} eye's label" for eye, column in header.by_eye.items()}
    used = ", ".join(f"'{name}'" + f" as {role}" * (fold(name) != role) for name, role in named.items())
    what = "Labels are from" if "label" in table.roles else "The scans are described by"
    decoded = f", with the choices in {reading.dictionary.name}" if reading.dictionary else ""
    return table._replace(rows=rows, note=f"{what} {path.name} ({sheet.form}; columns {used}){decoded}.")


@contextmanager
def _naming_faults(path: Path, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl raises almost anything on a damaged workbook
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read the {kind} {path}: {error.strerror}. Check the path.") from None
        cause = error if type(error) is ValueError else "it is damaged or cut off"
        raise InputError(f"Cannot read the {kind} {path}: {cause}. Save it again as UTF-8 CSV or .xlsx.") from None


def read_table(path: Path, reading: Reading | None = None) -> Table:
    """Read a CSV or `.xlsx` label table."""
    reading, fields = reading or Reading(), {}
    if reading.dictionary:
        with _naming_faults(reading.dictionary, "data dictionary"):
            fields = redcap.read_dictionary(reading.dictionary)
    with _naming_faults(path, "label table"):
        return _read(path, reading, fields)
