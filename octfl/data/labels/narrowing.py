"""Finding cells that may narrow a row to some of its scans, but that octfl did not understand or does not use.

A row for a patient labels all their scans. If an unused column says `left eye` or `slice 12`, that would be wrong, so
such rows label nothing until the site's options explain the column.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from octfl.common.text import shortened, some, whole
from octfl.data.labels import redcap
from octfl.data.labels.dates import day_of
from octfl.data.labels.headers import Column
from octfl.data.labels.table import Row, Table, eye_codes, is_blank
from octfl.data.options import Reading, Role
from octfl.data.readers.frame import matches
from octfl.data.readers.identifiers import laterality
from octfl.data.records import Finding, Scan

Coverage = list[tuple[Row, list[Scan]]]
"""Rows that give a label, each with the scans that it would label."""

# A column about the person or the grading cannot say which scans a row means.
_HARMLESS_WORD_LIST = """
    age sex gender dob birth birthdate birthday born surname firstname lastname initials race ethnicity weight bmi
    hba1c smoker smoking va bcva logmar iop cst cmt thickness grader graded reader reviewer reviewed rater annotator
    doctor clinician physician confidence decided note notes comment comments remark remarks complete timestamp
    hospital clinic centre center consent mrn record unnamed icd icd10 treatment
"""
_HARMLESS_WORDS = set(_HARMLESS_WORD_LIST.split())
_HARMLESS_NAMES = {"", "index", "row", "name", "patientname", "site", "source", "originallabel", "labelsource"}
_HARMLESS_NAMES |= {"redcapdataaccessgroup", "dataaccessgroup", "redcapsurveyidentifier", *redcap.INSTANCE}
_HARMLESS_DATE = re.compile(r"birth|born|dob|grad|review|decid|consent|timestamp|complete", re.IGNORECASE)

_NARROWING_WORDS = {"eye", "side", "laterality", "series", "volume", "image", "visit", "slice", "frame", "scan"}
_NARROWING_WORDS |= {"bscan", "auge", "oeil", "ojo", "occhio", "timepoint"}
_NAMES_A_SCAN = re.compile(r"\b(O[DS]|(?i:(right|left) eye|(b-?scan|slice|frame)s? \d+))\b")
_FRAME_HEADER = re.compile(r"slice|frame|b-?_? ?scan|schnitt|coupe|section", re.IGNORECASE)
_MAX_VALUES = 200


class _Suspect(NamedTuple):
    """A column that may narrow the rows, the values that suggest so, and the role that it seems to have."""

    column: Column
    values: set[str]
    role: Role | None


def _has_narrowing_name(column: Column) -> bool:
    return bool(column.words) and column.words[-1] in _NARROWING_WORDS


def _is_harmless(column: Column, role: Role | None) -> bool:
    """Tell whether a column is about the person or the grading. `Graded eye` and `Clinic date` are not."""
    if role is None and column.is_named(_HARMLESS_NAMES):
        return True
    if _HARMLESS_WORDS.isdisjoint(column.words) or role in ("eye", "frame"):
        return False
    if role == "visit":
        return bool(_HARMLESS_DATE.search(column.name))
    return not _has_narrowing_name(column) or column.eye_header is not None


def _likely_role(column: Column, values: set[str]) -> Role | None:
    if all(map(laterality, values)):
        return "eye"
    if all(day_of(value, day_first=True) or day_of(value, day_first=False) for value in values):
        return "visit"
    if _FRAME_HEADER.search(column.name) and all(whole(value).isdigit() for value in values):
        return "frame"
    return None


def _unexplained_columns(table: Table, reading: Reading) -> list[Column]:
    header = table.header
    explained = [*table.roles.values(), *header.by_eye.values(), *header.ignored(), header.record]
    if any(row.visit for row in table.rows):
        explained.append(header.event)
    return [
        column
        for column in header.columns
        if column not in explained and not any(matches(column.name, name) for name in reading.ignore_columns)
    ]


def _sample_values(table: Table, columns: list[Column], row_numbers: set[int]) -> dict[Column, set[str]]:
    """Collect some distinct cells of each column from those rows."""
    values: dict[Column, set[str]] = defaultdict(set)
    for number, row in table.cells():
        if number in row_numbers:
            for column in columns:
                if len(values[column]) < _MAX_VALUES:
                    values[column].add(column.cell(row)[:1000])
    return values


def _spans_volumes(scans: Iterable[Scan]) -> bool:
    """Tell whether the scans lie in several volumes or folders."""
    return len({scan.volume or scan.uid or scan.folder for scan in scans}) > 1


def _suspects(table: Table, reading: Reading, coverage: Coverage) -> Iterator[_Suspect]:
    """Yield each unused column that may narrow the rows that are for a patient or for several scans."""
    wide_rows = {row.number for row, scans in coverage if len(scans) > 1 or not row.file}
    columns = _unexplained_columns(table, reading) if wide_rows else []
    if not columns:
        return
    covers_several_scans = any(len(scans) > 1 for _, scans in coverage)
    covers_several_visits = any(len({scan.visit for scan in scans}) > 1 for _, scans in coverage)
    covers_several_volumes = any(_spans_volumes(scans) for _, scans in coverage)
    values_in_all_rows = _sample_values(table, columns, {row.number for row in table.rows})
    for column, cells in _sample_values(table, columns, wide_rows).items():
        values = cells - {""}
        if not values:
            continue
        role = _likely_role(column, values)
        if _is_harmless(column, role) or (role is None and column in table.header.subgroups.values()):
            telling = {value for value in values if _NAMES_A_SCAN.search(value)}  # such as a note that says `left eye`
            if telling:
                yield _Suspect(column, telling, None)
            continue
        picks_eye = role == "eye" or any(_NAMES_A_SCAN.search(value.replace("_", " ").upper()) for value in values)
        picks_visit = covers_several_visits and (role == "visit" or column is table.header.event)
        picks_volume = covers_several_volumes and _has_narrowing_name(column)
        picks_scan = covers_several_scans and (role == "frame" or len(values_in_all_rows[column]) > 1)
        if picks_eye or picks_visit or picks_volume or picks_scan:
            yield _Suspect(column, values, None if role in table.roles else role)


def _quoted(values: set[str]) -> str:
    return some([f"'{shortened(value, 30)}'" for value in sorted(values)], 3)


def _unknown_eyes(table: Table, codes: set[str], consequence: str) -> Finding:
    guess = eye_codes(list(codes))
    if not all(map(str.isdigit, guess)):
        example = f"{shortened(min(codes), 30)}: OD or OS"
    else:
        example = ", ".join(f"{shortened(code, 30)}: {eye}" for code, eye in list(guess.items())[:3])
    return Finding(
        f"The column '{table.roles['eye'].name}' holds {_quoted(codes)}, which octfl cannot read as eyes, "
        f"{consequence}. Say which eye each is in the reading options, as in 'eyes: {{{example}}}', or name REDCap's "
        "data dictionary under 'dictionary'.",
        {"eyes": guess},
    )


def _codes_in_wide_rows(coverage: Coverage) -> set[str]:
    return {
        row.unknown_eye
        for row, scans in coverage
        if row.unknown_eye and len({scan.volume or scan.file for scan in scans}) > 1
    }


def unread_eyes(table: Table) -> Iterator[Finding]:
    """Yield a finding for cells of the eye's column that were not understood. Beside eyes that were, 0 means none."""
    codes = {row.unknown_eye for row in table.rows if row.unknown_eye and not is_blank(row.unknown_eye)}
    if any(row.eye for row in table.rows):
        codes.discard("0")
    if codes:
        yield _unknown_eyes(table, codes, "so their rows give none")


def narrowing_cells(table: Table, reading: Reading, coverage: Coverage) -> Iterator[Finding]:
    """Yield each reason to doubt the rows that label several scans."""
    codes = _codes_in_wide_rows(coverage)
    if codes:
        yield _unknown_eyes(table, codes, "in rows that could label both")
    suspects = list(_suspects(table, reading, coverage))
    for column, values, role in suspects:
        if role:
            hint = " Frames count from 1." if role == "frame" else ""
            yield Finding(
                f"The column '{column.name}' ({_quoted(values)}) seems to give the {role} that a row means, but is not "
                f"in use. Name it in the reading options, as in 'columns: {{{role}: {column.name}}}', or list it under "
                f"'ignore_columns'.{hint}",
                {"columns": {role: column.name}},
            )
    without_role = [suspect for suspect in suspects if suspect.role is None]
    if without_role:
        shown = some([f"'{shortened(column.name)}' ({_quoted(values)})" for column, values, _ in without_role], 8)
        yield Finding(
            f"Rows would label several scans, but these columns may say which of them are meant: {shown}. Name the "
            "one for the eye, frame or visit under 'columns' in the reading options, and list the others under "
            "'ignore_columns'.",
            {"ignore_columns": [suspect.column.name for suspect in without_role]},
        )


def unverifiable_rows(coverage: Coverage, files_lacking: Mapping[Role, set[str]]) -> Iterator[Finding]:
    """Yield a finding for rows of one eye or visit that label several volumes whose own eye or visit is unknown."""
    for role, files in files_lacking.items():
        numbers = [
            row.number
            for row, scans in coverage
            if getattr(row, role) and _spans_volumes(scan for scan in scans if scan.file in files)
        ]
        if numbers:
            yield Finding(
                f"Rows for one {role} label several volumes or folders whose {role} is unknown (rows "
                f"{some(sorted(numbers))}). Say where the paths hold {{{role}}} with 'path_pattern' in the reading "
                "options, or give each its own row.",
                {},
            )
