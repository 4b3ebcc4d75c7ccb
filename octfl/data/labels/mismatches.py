"""Explaining why a table's rows find no scans, and guessing the options under which they would."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from octfl.common.text import counted, shortened, whole
from octfl.data.labels.dates import days_between
from octfl.data.labels.table import Row, Table
from octfl.data.labels.vocabulary import is_diagnosis
from octfl.data.records import Scan

_SAMPLE = 500
_NEAR_DAYS = 45
_EVERY_VISIT = "With 'columns: {visit: null}', a row holds for every visit."
_LIKE_A_LABEL = re.compile(r"diagnos|grad(e|ing)\b|label|class|dx|finding|patholog|categor", re.IGNORECASE)


def columns_by_content(table: Table, scans: list[Scan]) -> dict[str, str]:
    """Guess the columns for the roles that have none or a wrong one, from cells that are files, patients or classes."""
    rows = [row for _, row in islice(table.cells(), _SAMPLE)]
    files = {
        name for scan in scans for path in [PurePosixPath(scan.file.casefold())] for name in (path.name, path.stem)
    }
    patients = {scan.patient or scan.file.partition("/")[0] for scan in scans}
    tests: dict[str, Callable[[str], bool]] = {
        "patient": lambda cell: whole(cell) in patients,
        "file": lambda cell: cell.replace("\\", "/").rpartition("/")[2].casefold() in files,
        "label": is_diagnosis,
    }
    found: dict[str, str] = {}
    for role, fits in tests.items():
        free = [column for column in table.header.columns if column.name and column.name not in found.values()]
        hits = Counter({column.name: sum(fits(column.cell(row)) for row in rows) for column in free})
        if role == "label":
            hits.update(column.name for column in free if _LIKE_A_LABEL.search(" ".join(column.names)))
        if hits.total():
            found[role] = hits.most_common(1)[0][0]
    present = {role: columns[0].name for role, columns in table.header.found.items()}
    return {r: name for r, name in found.items() if name not in present.values() and (r != "label" or r not in present)}


def _pattern_for(patients: set[str], scans: list[Scan]) -> str | None:
    """Build a `path_pattern` from the first path in which one of `patients` stands as a word."""
    for scan in scans:
        for word in re.finditer(r"[^\W_]+", scan.file):
            if word[0] in patients:
                before, after = re.sub(r"[^\W_]+", "*", scan.file[: word.start()]), scan.file[word.end() :]
                return f"{before}{{patient}}{after[:1]}{'**' * bool(after)}"
    return None


def _of_visits(table: Table, dated: list[Row], unlisted: list[Scan]) -> tuple[str, dict[str, Any]]:
    name, visits = table.roles["visit"].name, dict[str | None, set[str]]()
    for scan in unlisted:
        visits.setdefault(scan.patient, set()).update([scan.visit] if scan.visit else [])
    gaps = [min(days_between(row.visit or "", day) for day in days) for row in dated if (days := visits[row.patient])]
    if near := [gap for gap in gaps if 0 < gap <= _NEAR_DAYS]:
        hint = f" Some dates under '{name}' are up to {counted(max(near), 'day')} from a scan's; 'visit_within_days'"
        return f"{hint} in the reading options allows that.", {"visit_within_days": max(near)}
    fault = "fit no scan's" if gaps else "cannot be matched, as the scans have none; 'path_pattern' can give {visit}"
    hint = f" Some dates under '{name}' {fault}. {_EVERY_VISIT}"
    return hint, {} if gaps else {"columns": {"visit": None}}


def explain(table: Table, unused: list[Row], scans: list[Scan], unlisted: list[Scan]) -> tuple[str, dict[str, Any]]:
    """Say why rows may have found no scan, in a sentence with a space before it, and give options that may help."""
    patients, waiting = {scan.patient for scan in scans if scan.patient}, {scan.patient for scan in unlisted}
    wanted = {row.patient for row in unused if row.patient and not row.file}
    if dated := [row for row in unused if row.visit and row.patient and row.patient in waiting]:
        return _of_visits(table, dated, unlisted)
    for row in [row for row in unused if row.visit and row.file][:1]:
        if scan := next((s for s in unlisted if s.visit and s.file.startswith(row.file.rstrip("/") + "/")), None):
            hint = f" Row {row.number} has {row.visit} under '{table.roles['visit'].name}', and {scan.file} is of"
            return f"{hint} {scan.visit}. {_EVERY_VISIT}", {"columns": {"visit": None}}
    if {p.lstrip("0").casefold() for p in wanted - patients} & {p.lstrip("0").casefold() for p in patients}:
        return " Some ids differ from the scans' only in leading zeros or letter case, which must agree.", {}
    if len(unlisted) == len(scans) and (columns := columns_by_content(table, scans)):
        role, name = next(iter(columns.items()))
        return f" The column '{name}' seems to give the {role}; name it under 'columns'.", {"columns": {role: name}}
    if wanted and any(not (scan.patient and scan.eye) for scan in unlisted):
        pattern = _pattern_for(wanted - patients, unlisted)
        hint = " If the paths hold the patient or the eye, say where with 'path_pattern' in the reading options."
        return hint, {"path_pattern": pattern} if pattern else {}
    return "", {}


def side_by_side(rows: list[Row], scans: list[Scan]) -> str:
    """Show how the table names a scan, and how the folder does."""
    row = next((row for row in rows if row.file or row.patient), None)
    if row is None:
        return f"No such row gives a file or patient; the folder has '{scans[0].file}'."
    if row.file:
        return f"Row {row.number} has '{shortened(row.file, 120)}', and the folder has '{scans[0].file}'."
    scan = next((scan for scan in scans if scan.patient == row.patient), scans[0])
    theirs = ", ".join(filter(None, [f"'{scan.patient}'" if scan.patient else "no patient", scan.eye, scan.visit]))
    ours = ", ".join(filter(None, [f"'{shortened(row.patient or '')}'", row.eye, row.visit]))
    return f"Row {row.number} has the patient {ours}, and {scan.file} has {theirs}."
