"""The dates of visits, in a table's cells and in paths."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta

from octfl.data.grouping import distinct, only

_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_DAY_FIRST_FORMATS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMATS = ("%m %d %Y", "%m %d %y")
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_TIME = re.compile(r"[T ]\d{1,2}:\d\d.*")
_IN_PATH = re.compile(
    r"""
    (?<![0-9])
    (?:
        (?P<year>(?:19|20)[0-9]{2}) (?P<mark>[-_.]?) (?P<month>[01][0-9]) (?P=mark) (?P<day>[0-3][0-9])
        (?:[T_]?[0-2][0-9][0-5][0-9][0-5][0-9])?  # a time of day
    |
        [0-3][0-9] (?P<other>[-_.]) [0-3][0-9] (?P=other) (?:19|20)[0-9]{2}  # the year last
    )
    (?![0-9])
    """,
    re.VERBOSE,
)


class BadDate(ValueError):
    """A cell is no date, or not in the order of day and month that the column's other cells have."""

    def __init__(self, cell: str) -> None:
        super().__init__(cell)
        self.cell = cell


class AmbiguousDate(BadDate):
    """A column's dates can be read with the day or with the month first, and this cell then differs."""


def day_of(cell: str, day_first: bool) -> str | None:
    """Read a date as `2024-03-11`, or return None. `day_first` matters only where the year comes last."""
    text = _TIME.sub("", cell[:40])
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)(\.0)?$", r"\1 \2 \3", text)
    text = " ".join(re.findall(r"\d+|[^\W\d_]+", text))
    ordered_formats = _DAY_FIRST_FORMATS if day_first else _MONTH_FIRST_FORMATS
    for form in (*_UNAMBIGUOUS_FORMATS, *ordered_formats):
        with suppress(ValueError):
            return datetime.strptime(text, form).date().isoformat()
    return None


def _serial(cell: str) -> str | None:
    """Read the count of days that a spreadsheet shows for a date that has lost its format, from 1982 to 2064."""
    found = re.fullmatch(r"([345][0-9]{4})([.,][0-9]+)?", cell)
    return (_SPREADSHEET_EPOCH + timedelta(int(found[1]))).isoformat() if found else None


def _read_all(cells: list[str], day_first: bool) -> dict[str, str]:
    days = {}
    for cell in cells:
        day = _serial(cell) or day_of(cell, day_first)
        if day is None:
            raise BadDate(cell)
        days[cell] = day
    return days


def read_dates(column: Iterable[str], day_first: bool | None) -> dict[str, str]:
    """Read a column's distinct dates, all in one order of day and month.

    Raises:
        BadDate: No order fits every cell. It names the cell at which the order that got furthest failed.
        AmbiguousDate: Both orders fit, with different results.
    """
    cells = distinct(column)
    orders = [True, False] if day_first is None else [day_first]
    readings = []
    failures = []
    for order in orders:
        try:
            readings.append(_read_all(cells, order))
        except BadDate as error:
            failures.append(error)
    if not readings:
        raise max(failures, key=lambda error: cells.index(error.cell))
    for cell in cells:
        if readings[0][cell] != readings[-1][cell]:
            raise AmbiguousDate(cell)
    return readings[0]


def dates_in(path: str) -> Iterator[tuple[re.Match[str], str | None]]:
    """Find the dates in a path, each with its reading if it has only one."""
    for found in _IN_PATH.finditer(path):
        if found["year"]:
            with suppress(ValueError):
                yield found, date(*map(int, found.group("year", "month", "day"))).isoformat()
        else:
            readings = {day_of(found[0], day_first=True), day_of(found[0], day_first=False)} - {None}
            if readings:
                yield found, only(readings)


def days_between(one: str, other: str) -> int:
    """Count the days between two dates."""
    return abs((date.fromisoformat(one) - date.fromisoformat(other)).days)
