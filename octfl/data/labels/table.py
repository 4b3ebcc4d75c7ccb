"""Reading a label table: finding its header, and checking its rows. Every cell is text."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

from octfl.common.errors import InputError
from octfl.common.text import fold, natural, shortened, some, suggest
from octfl.data.labels import redcap
from octfl.data.labels.dates import AmbiguousDate, BadDate, read_dates
from octfl.data.labels.headers import Column, Header
from octfl.data.labels.sheets import Sheet, cell_at, open_sheets
from octfl.data.labels.vocabulary import is_missing, may_be_missing
from octfl.data.options import Reading, Role, Unsettled
from octfl.data.readers.identifiers import laterality, patient_id

MAX_ROWS = 2_000_000
MAX_CELL = 1024
MAX_HEADER_ROW = 50

Cells = dict[str, str]
"""A row's cells, by role. The label of each eye is under `R` and `L`, and REDCap's keys are under their names."""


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


def _headers(sheet: Sheet, reading: Reading, fields: Mapping[str, redcap.Field]) -> Iterator[Table]:
    """Yield each of the sheet's first rows as the header of a table that has no rows yet."""
    for number, row in enumerate(islice(sheet.rows(), MAX_HEADER_ROW), 1):
        yield Table([], "", sheet, number, Header(row, reading.columns, fields, reading.subgroups), {})


def _first_usable(sheet: Sheet, reading: Reading, fields: Mapping[str, redcap.Field]) -> Table | None:
    try:
        return next((table for table in _headers(sheet, reading, fields) if table.header.usable), None)
    except ValueError:  # of a quotation, which may be none under the right separator
        return None


def _no_header(path: Path, sheets: list[Sheet], reading: Reading, fields: Mapping[str, redcap.Field]) -> NoHeader:
    tables = [table for sheet in sheets for table in _headers(sheet, reading, fields)]
    likeliest = max(tables, key=lambda table: (len(table.header.candidates), table.header.filled_cells), default=None)
    if likeliest is None or not likeliest.header.filled_cells:
        return NoHeader(f"{path} is empty, with no header row. Add the labels, or remove the table.")
    label, file, patient = (reading.columns.get(role) or role for role in ("label", "file", "patient"))
    names = [f"'{column.name[:40]}'" for column in likeliest.header.columns if column.name]
    message = (
        f"{path} has no header row with the column '{label}', and '{file}' or '{patient}'; the likeliest row is "
        f"{some(names, 12)}. Add or rename the headers, or name your own under 'columns' in the reading options."
    )
    checkboxes = [column for column in likeliest.header.columns if column.is_checkbox]
    for column in checkboxes[:3]:
        headers = [likeliest.header.cells[position] for position in column.positions]
        message += f" The checkboxes {some(headers, 3)} are one field, '{column.name}'."
    error = NoHeader(message)
    error.likeliest = likeliest
    return error


def _chosen_sheets(path: Path, wanted: str | None) -> list[Sheet]:
    sheets = open_sheets(path)
    names = [sheet.name for sheet in sheets if sheet.name]
    if wanted is None or not names:
        return sheets
    chosen = [sheet for sheet in sheets if fold(sheet.name or "") == fold(wanted)]
    if not chosen:
        raise InputError(f"{path} has no sheet '{wanted}'. {suggest(wanted, names)}")
    return chosen


def _find_header(path: Path, reading: Reading, fields: Mapping[str, redcap.Field]) -> Table:
    """Choose the sheet and its header row, preferring visible sheets and then a label column of a usual name."""
    sheets = _chosen_sheets(path, reading.sheet)
    tables = list(filter(None, (_first_usable(sheet, reading, fields) for sheet in sheets)))
    tables = [table for table in tables if not table.sheet.hidden] or tables
    tables = [table for table in tables if "label" in table.header.candidates.keys() - table.header.guessed] or tables
    if not tables:
        raise _no_header(path, sheets, reading, fields)
    best, *others = tables
    if others and best.sheet.name:
        raise Unsettled(
            f"{path} has labels in {best.sheet.description} and {others[0].sheet.description}. Name one under 'sheet' "
            "in the reading options, or keep them in one sheet.",
            sheet=best.sheet.name,
        )
    return best


def _roles(header: Header, path: Path) -> dict[Role, Column]:
    for role, name in header.chosen.items():
        if name and role not in header.candidates:
            names = {column.name for column in header.columns if column.name}
            raise InputError(f"{path} has no column '{name}'. {suggest(name, names)}")
    for role, (first, *others) in header.candidates.items():
        if others:
            raise Unsettled(
                f"{path}: both '{first.name}' and '{others[0].name}' could be the {role} column. Give the name "
                f"'{role}' to the right one alone, or name it under 'columns' in the reading options.",
                columns={role: first.name},
            )
    return {role: columns[0] for role, columns in header.candidates.items()}


def _columns_in_use(table: Table) -> dict[str, Column]:
    header = table.header
    redcap_keys = {"record": header.record, "event": header.event, "instance": header.instance}
    named = [*table.roles.items(), *header.by_eye.items(), *redcap_keys.items()]
    return {name: column for name, column in named if column}


def _cells(table: Table, reading: Reading, path: Path) -> dict[int, Cells]:
    """Read the cells that are in use, by row number and role. Codes that the site's options name stay codes."""
    header = table.header
    columns = _columns_in_use(table)
    named_labels = frozenset(map(fold, [*reading.spellings, *(reading.classes or [])]))
    named_eyes = frozenset(map(fold, reading.eyes))
    positions = [position for column in columns.values() for position in column.positions]
    cells_by_row = {}
    for number, row in table.cells():
        if number > MAX_ROWS:
            raise ValueError(f"it is past the limit of {MAX_ROWS:,} rows")
        if not table.sheet.name and any(cell.strip() for cell in row[len(header.cells) :]):
            raise InputError(
                f"{path}, row {number} has more cells than the header. Put text that holds the separator "
                "in double quotes."
            )
        cells = {
            role: column.cell(row, kept_codes=named_eyes if role == "eye" else named_labels)
            for role, column in columns.items()
        }
        for role, cell in cells.items():
            if len(cell) > MAX_CELL:
                raise InputError(
                    f"{path}, row {number}: the cell under '{columns[role].name}' ('{shortened(cell, 30)}') is past "
                    f"the limit of {MAX_CELL:,} characters. Shorten it, or move the text to another column."
                )
        repeats_header = all(cell_at(row, position) == header.cells[position] for position in positions)
        if any(cells.values()) and not repeats_header:
            cells_by_row[number] = cells
    return cells_by_row


def is_blank(cell: str) -> bool:
    """Tell whether a cell that is no label stands for no value."""
    return cell in ("", "-") or is_missing(cell) or may_be_missing(cell)


def _visits(table: Table, cells: dict[int, Cells], reading: Reading, path: Path) -> dict[str, str]:
    """Read each distinct date. A column that was only guessed to hold the visits loses that role if it fails."""
    first_rows: dict[str, int] = {}
    for number, row in cells.items():
        first_rows.setdefault(row.get("visit", ""), number)
    try:
        return read_dates([cell for cell in first_rows if not is_blank(cell)], reading.day_first)
    except BadDate as error:
        if "visit" in table.header.guessed:
            del table.roles["visit"]
            return {}
        where = f"{path}, row {first_rows[error.cell]}: the date '{shortened(error.cell)}'"
        if isinstance(error, AmbiguousDate):
            message = f"{where} can be read in two ways. Set 'day_first' to true or false in the reading options."
            raise Unsettled(message, day_first=True) from None
        raise InputError(f"{where} cannot be read, or not as the others are. Write it as in 2024-03-31.") from None


def _lateralities(table: Table, cells: dict[int, Cells], reading: Reading) -> dict[str, str | None]:
    """Read each distinct eye as `R`, `L`, `B` or None. A column that was only guessed loses that role on any None."""
    codes = {fold(code): eye for code, eye in reading.eyes.items()}
    distinct = {row.get("eye", "") for row in cells.values()}
    lateralities = {cell: laterality(codes.get(fold(cell), cell)) if cell else "B" for cell in distinct}
    if "eye" in table.header.guessed and None in lateralities.values():
        del table.roles["eye"]
        return dict.fromkeys(lateralities, "B")
    return lateralities


def eye_codes(codes: list[str]) -> dict[str, str]:
    """Guess the option `eyes` for codes that were not understood: the right eye usually comes first."""
    eyes = chain(["OD", "OS"], repeat("OU"))
    return dict(zip(sorted(codes, key=natural), eyes, strict=False))


def _whole_number(cell: str) -> int:
    """Parse a whole number from 1 however a spreadsheet wrote it, or return 0. `1.000` could be a thousand."""
    if not re.fullmatch(r"\d{1,9}([.,]0{1,2})?|\d([.,]\d+)?[eE]\+?0*\d", cell):
        return 0
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() else 0


@dataclass(frozen=True)
class _RowParser:
    """Makes rows of cells, given the reading of each distinct eye and date."""

    table: Table
    path: Path
    lateralities: dict[str, str | None]
    visits: dict[str, str]

    def _check(self, number: int, file: str, frame: str, eye: str) -> None:
        where = f"{self.path}, row {number}"
        if frame and not _whole_number(frame):
            raise InputError(f"{where}: the frame is '{frame}'. Give a whole number from 1, or none.")
        if frame and not file:
            raise InputError(f"{where} gives a frame but no file. Add the file.")
        if not file and not self.lateralities[eye]:
            raise Unsettled(
                f"{where}: the eye is '{eye}', in the column '{self.table.roles['eye'].name}'. Give OD or R, OS or L, "
                "or OU or none for both; or say what each code means under 'eyes' in the reading options.",
                eyes=eye_codes([cell for cell, side in self.lateralities.items() if not side]),
            )
        if "\n" in file or "\r" in file:
            raise InputError(f"{where}: the file's name runs over several lines. Check its quotation marks.")

    def parse(self, number: int, cells: Cells) -> list[Row]:
        """Make one row, or one for each eye if the table has a label column for each."""
        file, frame, eye = (cells.get(role, "") for role in ("file", "frame", "eye"))
        self._check(number, file, frame, eye)
        side = self.lateralities[eye]
        row = Row(
            number,
            file,
            label=_label(cells.get("label", "")),
            patient=patient_id(cells.get("patient")),
            frame=_whole_number(frame) if frame else None,
            eye=None if side == "B" else side,
            split=cells.get("split"),
            visit=self.visits.get(cells.get("visit", "")),
            unknown_eye=None if side else eye,
        )
        if not self.table.header.by_eye:
            return [row]
        return [
            replace(row, label=_label(cells[column_eye]), eye=column_eye, side=column_eye, unknown_eye=None)
            for column_eye in self.table.header.by_eye
            if row.eye in (None, column_eye)
        ]


def _label(cell: str) -> str | None:
    return " ".join(cell.split()) or None


def _describe(table: Table, path: Path, dictionary: Path | None) -> str:
    """Say in a sentence how the table was read."""
    uses: dict[str, str] = {column.name: role for role, column in table.roles.items()}
    for eye, column in table.header.by_eye.items():
        uses[column.name] = "right eye's label" if eye == "R" else "left eye's label"
    columns = ", ".join(f"'{name}'" if fold(name) == use else f"'{name}' as {use}" for name, use in uses.items())
    opening = "Labels are from" if "label" in table.roles else "The scans are described by"
    choices = f", with the choices in {dictionary.name}" if dictionary else ""
    return f"{opening} {path.name} ({table.sheet.description}; columns {columns}){choices}."


def _read(path: Path, reading: Reading, fields: Mapping[str, redcap.Field]) -> Table:
    table = _find_header(path, reading, fields)
    table.roles.update(_roles(table.header, path))
    cells = _cells(table, reading, path)
    if not any(any(map(str.strip, row)) for _, row in table.cells()):
        raise InputError(f"{path} is empty below its header. Add a row for each scan or patient, or remove the table.")
    if table.header.from_redcap:
        redcap.fill_from_other_forms(list(cells.values()))
        cells = {number: row for number, row in cells.items() if any(map(row.get, ("file", "label", "R", "L")))}
    parser = _RowParser(table, path, _lateralities(table, cells, reading), _visits(table, cells, reading, path))
    rows = [row for number, row_cells in cells.items() for row in parser.parse(number, row_cells)]
    return table._replace(rows=rows, note=_describe(table, path, reading.dictionary))


@contextmanager
def explaining_errors(path: Path, kind: str) -> Iterator[None]:
    """Turn any failure to read the file into an `InputError` that names it."""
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
    reading = reading or Reading()
    fields = {}
    if reading.dictionary:
        with explaining_errors(reading.dictionary, "data dictionary"):
            fields = redcap.read_dictionary(reading.dictionary)
    with explaining_errors(path, "label table"):
        return _read(path, reading, fields)
