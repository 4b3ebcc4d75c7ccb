"""Which scans a fetch is for: a list of patients, and a range of dates."""

from dataclasses import dataclass
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.text import whole
from octfl.data.grouping import distinct, only
from octfl.data.labels.headers import Header
from octfl.data.labels.sheets import Sheet, cell_at, open_sheets, tidy
from octfl.data.labels.table import MAX_HEADER_ROW, explaining_errors
from octfl.data.readers.identifiers import patient_id

_MAX_ID_LENGTH = 64
_NOT_IN_AN_ID = set("*?\\\n\r")  # a PACS reads the first two as wildcards, and the third as a separator


@dataclass(frozen=True)
class Days:
    """A range of study dates, with both its ends. A study without a date is only in the range that has no ends."""

    since: date | None = None
    until: date | None = None

    def __contains__(self, day: date | None) -> bool:
        if day is None:
            return self == Days()
        return (self.since or date.min) <= day <= (self.until or date.max)

    def split_at(self, day: date) -> list["Days"]:
        """Divide the range into that day, and those before and after it. A range of one day has no parts."""
        parts = []
        if day > (self.since or date.min):
            parts.append(Days(self.since, day - timedelta(days=1)))
        if day < (self.until or date.max):
            parts.append(Days(day + timedelta(days=1), self.until))
        return [Days(day, day), *parts] if parts else []


def _day(given: str | date | None, option: str) -> date | None:
    """Read a date that is written with its year first."""
    if given is None:
        return None
    try:
        return date.fromisoformat(str(given).strip())
    except ValueError:
        raise InputError(f"{option} {given} is not a date. Write it as in 2024-03-31.") from None


def read_days(since: str | date | None, until: str | date | None) -> Days:
    """Read a range from its first and last date."""
    days = Days(_day(since, "--since"), _day(until, "--until"))
    if days.since and days.since not in days:
        raise InputError(f"--since {days.since} is later than --until {days.until}. Swap them.")
    return days


def _patient_column(sheet: Sheet) -> dict[int, str] | None:
    """Read the cells below a header that names the patient, by row number."""
    rows = enumerate(sheet.rows(), 1)
    for _, row in islice(rows, MAX_HEADER_ROW):
        column = only(Header(row, {}, {}).candidates.get("patient", []))
        if column:
            return {number: column.cell(row) for number, row in rows if tidy(column.cell(row)) != column.name}
    return None


def _plain_list(sheets: list[Sheet], path: Path) -> dict[int, str]:
    """Read a list of one column and no header, by row number."""
    if sheets[0].name:
        sheet = next(sheet for sheet in sheets if not sheet.hidden)
    else:
        sheet = max(sheets, key=lambda sheet: max(map(len, sheet.rows()), default=0))  # by the separator that it has
    cells = {}
    for number, row in enumerate(sheet.rows(), 1):
        filled = [position for position in range(len(row)) if cell_at(row, position)]
        if len(filled) > 1:
            raise InputError(
                f"{path}, row {number} has several cells. Give one id on each line, or head their column 'patient'."
            )
        if filled:
            cells[number] = cell_at(row, filled[0])
    return cells


def read_patients(path: Path) -> list[str]:
    """Read patient ids from a list with one on each line, or from a table's patient column."""
    with explaining_errors(path, "list of patients"):
        sheets = open_sheets(path)
        columns = (_patient_column(sheet) for sheet in sheets if not sheet.hidden)
        cells = next((column for column in columns if column is not None), None)
        if cells is None:
            cells = _plain_list(sheets, path)
    for number, cell in cells.items():
        if len(cell) > _MAX_ID_LENGTH or _NOT_IN_AN_ID.intersection(cell):
            raise InputError(
                f"{path}, row {number} is no patient id, which has at most {_MAX_ID_LENGTH} characters and no *, ? or "
                "\\. Give each id in full."
            )
    patients = distinct(whole(cell) for cell in cells.values() if patient_id(cell))
    if not patients:
        raise InputError(f"{path} lists no patient. Give one id on each line.")
    return patients
