"""Reading a label table: finding its header and columns, and checking its rows. Every cell is text."""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from octfl.data.labels.sheets import Sheet, open_sheets
from octfl.data.options import Reading, Role
from octfl.data.readers.frame import eye_of, patient_id
from octfl.errors import InputError
from octfl.text import fold, plain_cell, some, suggest

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50
_NAMES: dict[Role, list[set[str]]] = {  # a name in an earlier set outranks those in later ones
    "file": [
        {"file"},
        {"filename", "filepath", "path", "image", "imagename", "imagefile", "imagepath", "sopinstanceuid"},
        {"volume", "folder"},
    ],
    "label": [{"label"}, {"class", "diagnosis", "disease"}],
    "patient": [{"patient"}, {"patientid", "subject", "subjectid"}],
    "frame": [{"frame"}, {"framenumber"}],
    "eye": [{"eye"}, {"laterality"}],
    "split": [{"split"}],
}
_BOTH_EYES = {"", "b", "ou", "both", "bilateral"}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))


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


def _tidy(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return plain_cell(cell.replace("\0", "").strip())  # databases pad text with NUL


def _candidates(row: list[str], chosen: Mapping[Role, str | None]) -> dict[Role, list[int]]:
    """Find, for each role, the cells of `row` that could head its column."""
    cells = [fold(_tidy(cell)).strip("#*:") for cell in row]
    taken = {role: fold(name).strip("#*:") for role, name in chosen.items() if name}
    found = {}
    for role, usual in _NAMES.items():
        ranks = [names - set(taken.values()) for names in usual] if role not in chosen else []
        for names in [{taken[role]}] if role in taken else ranks:
            if positions := [i for i, cell in enumerate(cells) if cell in names]:
                found[role] = positions
                break
    return found


def _is_header(found: Mapping[Role, object]) -> bool:
    return "label" in found and ("file" in found or "patient" in found)


def _header_row(sheet: Sheet, reading: Reading) -> int | None:
    try:
        top = enumerate(islice(sheet.rows(), _HEADER_WITHIN))
        return next((number for number, row in top if _is_header(_candidates(row, reading.columns))), None)
    except ValueError:  # of a quotation, which may be none under the right separator
        return None


def _no_header(path: Path, sheets: list[Sheet], reading: Reading) -> InputError:
    rows = [row for sheet in sheets for row in islice(sheet.rows(), _HEADER_WITHIN)]
    likeliest = max(rows, key=lambda row: (len(_candidates(row, reading.columns)), sum(map(bool, row))), default=[])
    cells = [f"'{cell.strip()[:40]}'" for cell in likeliest if cell.strip()]
    wanted = {role: reading.columns.get(role) or role for role in _NAMES}
    return InputError(
        f"{path} has no header row with the column '{wanted['label']}', and '{wanted['file']}' or "
        f"'{wanted['patient']}'{f'; the likeliest row is {some(cells, 12)}' if cells else ''}. Add or rename the "
        "headers, or name your own under 'columns' in the reading options."
    )


def _find_header(path: Path, reading: Reading) -> tuple[Sheet, int]:
    sheets = open_sheets(path)
    if reading.sheet is not None and (names := [sheet.name for sheet in sheets if sheet.name]):
        sheets = [sheet for sheet in sheets if fold(sheet.name or "") == fold(reading.sheet)]
        if not sheets:
            raise InputError(f"{path} has no sheet '{reading.sheet}'. {suggest(reading.sheet, names)}")
    usable = [(sheet, top) for sheet in sheets if (top := _header_row(sheet, reading)) is not None]
    usable = [(sheet, top) for sheet, top in usable if not sheet.hidden] or usable
    if not usable:
        raise _no_header(path, sheets, reading)
    if len(usable) > 1 and usable[0][0].name:
        raise InputError(
            f"{path} has labels in {usable[0][0].form} and {usable[1][0].form}. Name one under 'sheet' in the reading "
            "options, or keep them in one sheet."
        )
    return usable[0]


def _columns(header: list[str], reading: Reading, path: Path) -> dict[Role, int]:
    found = _candidates(header, reading.columns)
    for role, name in reading.columns.items():
        if name and role not in found:
            raise InputError(f"{path} has no column '{name}'. {suggest(name, filter(None, map(str.strip, header)))}")
    for role, (first, *others) in found.items():
        if others:
            raise InputError(
                f"{path}: both '{header[first]}' and '{header[others[0]]}' could be the {role} column. Give the name "
                f"'{role}' to the right one alone, or name it under 'columns' in the reading options."
            )
    return {role: positions[0] for role, positions in found.items()}


def _whole_number(cell: str) -> int:
    """Parse a whole number from 1 however a spreadsheet wrote it, or return 0. `1.000` could be a thousand."""
    if not re.fullmatch(r"\d{1,9}([.,]0{1,2})?|\d([.,]\d+)?[eE]\+?0*\d", cell):
        return 0
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() else 0


def _row(number: int, cells: dict[Role, str], path: Path) -> Row:
    file, frame, eye = cells.get("file", ""), cells.get("frame", ""), cells.get("eye", "")
    if (whole := _whole_number(frame) if frame else None) == 0:
        raise InputError(f"{path}, row {number}: the frame is '{frame}'. Give a whole number from 1, or none.")
    if frame and not file:
        raise InputError(f"{path}, row {number} gives a frame but no file. Add the file.")
    if not file and not eye_of(eye) and fold(eye) not in _BOTH_EYES:
        raise InputError(f"{path}, row {number}: the eye is '{eye}'. Give OD or R, OS or L, or OU or none for both.")
    if "\n" in file or "\r" in file:
        raise InputError(f"{path}, row {number}: the file's name runs over several lines. Check its quotation marks.")
    label, patient = " ".join(cells["label"].split()) or None, patient_id(cells.get("patient"))
    return Row(number, file, label, patient, whole, eye_of(eye), cells.get("split"))


def _rows(cells: Iterator[tuple[int, list[str]]], width: int | None, path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, row in cells:
        if number > MAX_ROWS:
            raise ValueError(f"it is past the limit of {MAX_ROWS:,} rows")
        if width is not None and any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{path}, row {number} has more cells than the header. Put text that holds the separator "
                "in double quotes."
            )
        yield number, row


def _read(path: Path, reading: Reading) -> tuple[list[Row], str]:
    sheet, top = _find_header(path, reading)
    cells = islice(enumerate(sheet.rows(), 1), top, None)
    header = next(cells)[1]
    columns = _columns(header, reading, path)
    heads = {role: _tidy(header[i]) for role, i in columns.items()}
    rows = []
    for number, row in _rows(cells, None if sheet.name else len(header), path):
        values = {role: _tidy(row[i]) if i < len(row) else "" for role, i in columns.items()}
        if any(values.values()) and values != heads:
            rows.append(_row(number, values, path))
    used = ", ".join(f"'{head}'" + f" as {role}" * (fold(head) != role) for role, head in heads.items())
    return rows, f"Labels are from {path.name} ({sheet.form}; columns {used})."


def read_table(path: Path, reading: Reading | None = None) -> tuple[list[Row], str]:
    """Read the rows of a CSV or `.xlsx` label table, and say in a sentence how it was read."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            return _read(path, reading or Reading())
    except InputError:
        raise
    except Exception as error:  # openpyxl raises almost anything on a damaged workbook
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read the label table {path}: {error.strerror}. Check the path.") from None
        cause = error if type(error) is ValueError else "it is damaged or cut off"
        raise InputError(f"Cannot read the label table {path}: {cause}. Save it again as UTF-8 CSV or .xlsx.") from None
