"""Reading a label table as people save it. Every cell is read as text."""

import codecs
import csv
import io
import re
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path

from octfl.errors import InputError
from octfl.text import fold, plain_cell

MAX_BYTES = 256 * 2**20
_HEADER_WITHIN = 50
_COLUMNS = {  # the first name of each wins over the others
    "file": ("file", "filename", "filepath", "path", "image"),
    "label": ("label", "class", "diagnosis", "disease"),
    "patient": ("patient", "patientid"),
    "frame": ("frame", "framenumber"),
}


@dataclass(frozen=True, slots=True)
class Row:
    """One row of the table. `number` is what a spreadsheet shows beside it."""

    number: int
    file: str
    label: str | None
    patient: str | None
    frame: int | None


def _decode(raw: bytes) -> tuple[str, str]:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:200]:
        encodings = ["utf-16-le" if raw[1:200:2].count(0) > raw[0:200:2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8", "windows-1252"]
    for encoding in encodings:
        try:
            return raw.decode(encoding).lstrip("\ufeff"), encoding
        except UnicodeDecodeError:
            continue
    raise ValueError("its text encoding is unknown")


def _header(cells: list[list[str]]) -> int | None:
    for number, row in enumerate(cells[:_HEADER_WITHIN]):
        names = {fold(cell) for cell in row}
        if not names.isdisjoint(_COLUMNS["file"]) and not names.isdisjoint(_COLUMNS["label"]):
            return number
    return None


def _text_sheets(raw: bytes) -> dict[str, list[list[str]]]:
    text, encoding = _decode(raw)
    for separator in ",;\t|":
        top = csv.reader(text[:100_000].splitlines()[:_HEADER_WITHIN], delimiter=separator, skipinitialspace=True)
        if _header(list(top)) is None:
            continue
        for strict in (True, False):
            reader = csv.reader(
                io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
            )
            cells: list[list[str]] = []
            try:
                cells.extend(reader)
                return {f"{encoding}, separated by {separator!r}": cells}
            except csv.Error as error:
                if "expected after" not in str(error):  # that one is only a space after a closing quote
                    raise ValueError(f"row {len(cells) + 1} has a quotation mark that is never closed") from error
    return {}


def _cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


def _workbook_sheets(raw: bytes) -> dict[str, list[list[str]]]:
    import openpyxl  # slow to import

    if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(raw)).infolist()) > 4 * MAX_BYTES:
        raise ValueError("it unpacks to more than 1 GiB")
    sheets = {}
    for sheet in openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()
        sheets[f"sheet '{sheet.title}'"] = [list(map(_cell_text, row)) for row in sheet.values]
    return sheets


def _sheet(path: Path) -> tuple[str, list[list[str]], int]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        raw = path.read_bytes()
        sheets = _workbook_sheets(raw) if raw.startswith(b"PK\3\4") else _text_sheets(raw)
    except OSError as error:
        raise InputError(f"Cannot read the label table {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, SyntaxError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read the label table {path}: {error}. Save it again as UTF-8 CSV.") from None
    usable = [(name, cells, top) for name, cells in sheets.items() if (top := _header(cells)) is not None]
    if not usable:
        raise InputError(f"{path} has no header row with the columns 'file' and 'label'. Add one.")
    if len(usable) > 1:
        raise InputError(f"{path} has labels in {usable[0][0]} and {usable[1][0]}. Keep them in one sheet.")
    return usable[0]


def _columns(header: list[str], path: Path) -> dict[str, int]:
    columns = {}
    for role, names in _COLUMNS.items():
        found = [i for i, cell in enumerate(header) if fold(cell) == names[0]]
        found = found or [i for i, cell in enumerate(header) if fold(cell) in names]
        if len(found) > 1:
            raise InputError(
                f"{path}: both '{header[found[0]]}' and '{header[found[1]]}' could be the {role} column. "
                f"Give the name '{role}' to the right one alone."
            )
        if found:
            columns[role] = found[0]
    return columns


def _tidy(cell: str) -> str:
    return plain_cell(unicodedata.normalize("NFC", cell.replace("\u200b", "").strip()))


def _row(number: int, cells: dict[str, str], path: Path) -> Row:
    label, frame = " ".join(cells["label"].split()), cells.get("frame", "")
    if label and not any(c.isalnum() or c in "+-" for c in label):
        raise InputError(f"{path}, row {number}: '{label}' is not a class. Leave the cell blank if unknown.")
    whole = re.fullmatch(r"0*([1-9][0-9]{0,8})(?:[.,]0+)?", frame)
    if frame and not whole:
        raise InputError(f"{path}, row {number}: the frame is '{frame}'. Give a whole number from 1, or none.")
    return Row(number, cells["file"], label or None, cells.get("patient") or None, int(whole[1]) if whole else None)


def read_table(path: Path) -> tuple[list[Row], str]:
    """The rows of a CSV or `.xlsx` label table, and a sentence on how it was read."""
    form, cells, top = _sheet(path)
    header = cells[top]
    columns = _columns(header, path)
    rows = []
    for number, row in enumerate(cells[top + 1 :], top + 2):
        if not form.startswith("sheet") and any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"{path}, row {number} has more cells than the header. Put text that holds the separator "
                "in double quotes."
            )
        values = {role: _tidy(row[i]) if i < len(row) else "" for role, i in columns.items()}
        if any(values.values()) and row != header:
            rows.append(_row(number, values, path))
    used = ", ".join(f"'{header[i].strip()}'" for i in columns.values())
    return rows, f"Labels are from {path.name} ({form}; columns {used})."
