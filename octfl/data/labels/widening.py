"""Keeping a label from widening: a row must not label several scans if a cell that was not understood narrows it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from octfl.common.text import shortened, some, whole, words
from octfl.data.labels import redcap
from octfl.data.labels.dates import day_of
from octfl.data.labels.headers import Column
from octfl.data.labels.table import Row, Table, eye_codes
from octfl.data.options import Reading, Role
from octfl.data.readers.frame import matches, side_of
from octfl.data.records import Scan

Reach = list[tuple[Row, list[Scan]]]
"""Rows that give a label, each with the scans that it would label."""

_OF_NO_SCAN = """
    age sex gender dob birth birthdate birthday born surname firstname lastname initials race ethnicity weight bmi
    hba1c smoker smoking va bcva logmar iop cst cmt thickness grader graded reader reviewer reviewed rater annotator
    doctor clinician physician confidence decided note notes comment comments remark remarks complete timestamp
    hospital clinic centre center consent mrn record unnamed icd icd10 treatment
"""
_WORDS_OF_NO_SCAN = set(_OF_NO_SCAN.split())
"""Words in the headers of columns about the person or the grading, which cannot say which scans a row means."""
_NAMES_OF_NO_SCAN = {"", "index", "row", "name", "patientname", "site", "source", "originallabel", "labelsource"}
_NAMES_OF_NO_SCAN |= {"redcapdataaccessgroup", "dataaccessgroup", "redcapsurveyidentifier", *redcap.INSTANCE}
_NAMES_A_SCAN = re.compile(r"\b(O[DS]|(?i:(right|left) eye|(b-?scan|slice|frame)s? \d+))\b")
_FRAME = re.compile(r"slice|frame|b-?_? ?scan|schnitt|coupe|section", re.IGNORECASE)
_OF_SOME_SCANS = {"eye", "side", "laterality", "series", "volume", "image", "visit", "slice", "frame", "scan", "bscan"}
_OF_SOME_SCANS |= {"auge", "oeil", "ojo", "occhio", "timepoint"}
_DATE_OF_NO_VISIT = re.compile(r"birth|born|dob|grad|review|decid|consent|timestamp|complete", re.IGNORECASE)
_MOST_VALUES = 200


def _of_no_scan(column: Column, role: Role | None) -> bool:
    """Tell whether a column is about the person or the grading. `Graded eye` and `Clinic date` are not."""
    found = words(column.name[:200])
    if role is None and column.is_named(_NAMES_OF_NO_SCAN):
        return True
    if _WORDS_OF_NO_SCAN.isdisjoint(found) or role in ("eye", "frame"):
        return False
    if role == "visit":
        return bool(_DATE_OF_NO_VISIT.search(column.name))
    return found[-1] not in _OF_SOME_SCANS or column.side() is not None


def _likely_role(column: Column, values: set[str]) -> Role | None:
    if all(map(side_of, values)):
        return "eye"
    if all(day_of(value, True) or day_of(value, False) for value in values):
        return "visit"
    return "frame" if _FRAME.search(column.name) and all(whole(value).isdigit() for value in values) else None


def _unexplained(table: Table, reading: Reading) -> list[Column]:
    header = table.header
    explained = [*table.roles.values(), *header.by_eye.values(), *header.ignored(), *header.record]
    explained += header.event if any(row.visit for row in table.rows) else []
    return [
        column
        for column in header.columns
        if column not in explained and not any(matches(column.name, name) for name in reading.ignore_columns)
    ]


def _values(table: Table, columns: list[Column], rows: set[int]) -> dict[Column, set[str]]:
    values: dict[Column, set[str]] = defaultdict(set)
    for number, row in table.cells():
        for column in columns if number in rows else ():
            if len(values[column]) < _MOST_VALUES:
                values[column].add(column.cell(row)[:1000])
    return values


def _parts(scans: Iterable[Scan]) -> int:
    """Count the volumes and folders in which scans lie."""
    return len({scan.volume or scan.uid or scan.file.rpartition("/")[0] for scan in scans})


def _narrowing(table: Table, reading: Reading, reach: Reach) -> Iterator[tuple[Column, set[str], Role | None]]:
    """Yield each column that may narrow the rows, with its values in those that label several scans."""
    wide = {row.number for row, scans in reach if len(scans) > 1 or not row.file}
    columns = _unexplained(table, reading) if wide else []
    if not columns:
        return
    several = any(len(scans) > 1 for _, scans in reach)
    visits = any(len({scan.visit for scan in scans}) > 1 for _, scans in reach)
    spread = any(_parts(scans) > 1 for _, scans in reach)
    everywhere = _values(table, columns, {row.number for row in table.rows})
    for column, found in _values(table, columns, wide).items():
        if not (values := found - {""}):
            continue
        role = _likely_role(column, values)
        if _of_no_scan(column, role):
            if told := set(filter(_NAMES_A_SCAN.search, values)):
                yield column, told, None
            continue
        of_visits = visits and (role == "visit" or column in table.header.event)
        of_an_eye = role == "eye" or any(_NAMES_A_SCAN.search(v.replace("_", " ").upper()) for v in values)
        by_name = spread and not _OF_SOME_SCANS.isdisjoint(words(column.name[:200])[-1:])
        if of_an_eye or by_name or (several and (len(everywhere[column]) > 1 or role == "frame" or of_visits)):
            yield column, values, role if role not in table.roles else None


def unconfirmed(reach: Reach, lacking: Mapping[Role, set[str]]) -> Iterator[str]:
    """Yield a problem for rows of one eye or visit that label several volumes or folders of files that lack one."""
    for role, files in lacking.items():
        rows = [
            row.number for row, scans in reach if getattr(row, role) and _parts(s for s in scans if s.file in files) > 1
        ]
        if rows:
            yield (
                f"Rows for one {role} label several volumes or folders whose {role} is unknown (rows "
                f"{some(sorted(rows))}). Say where the paths hold {{{role}}} with 'path_pattern' in the reading "
                "options, or give each its own row."
            )


def _shown(values: set[str]) -> str:
    return some([f"'{shortened(value, 30)}'" for value in sorted(values)], 3)


def doubts(table: Table, reading: Reading, reach: Reach) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each reason to doubt the rows that label several scans, with the options that may settle it."""
    codes = {
        row.unknown_eye
        for row, scans in reach
        if row.unknown_eye and len({scan.volume or scan.file for scan in scans}) > 1
    }
    if codes:
        guess = eye_codes(list(codes))
        example = ", ".join(f"{shortened(code, 30)}: {eye}" for code, eye in list(guess.items())[:3])
        yield (
            f"The column '{table.roles['eye'].name}' holds {_shown(codes)}, which octfl cannot read as eyes, in rows "
            f"that could label both. Say which eye each is in the reading options, as in 'eyes: {{{example}}}', or "
            "name REDCap's data dictionary under 'dictionary'.",
            {"eyes": guess},
        )
    unknown = []
    for column, values, role in _narrowing(table, reading, reach):
        if role is None:
            unknown.append((column.name, values))
            continue
        counted_from = " Frames count from 1." * (role == "frame")
        yield (
            f"The column '{column.name}' ({_shown(values)}) seems to give the {role} that a row means, but is not in "
            f"use. Name it in the reading options, as in 'columns: {{{role}: {column.name}}}', or list it under "
            f"'ignore_columns'.{counted_from}",
            {"columns": {role: column.name}},
        )
    if unknown:
        shown = some([f"'{shortened(name)}' ({_shown(values)})" for name, values in unknown], 8)
        yield (
            f"Rows would label several scans, but these columns may say which of them are meant: {shown}. Name the "
            "one for the eye, frame or visit under 'columns' in the reading options, and list the others under "
            "'ignore_columns'.",
            {"ignore_columns": [name for name, _ in unknown]},
        )
