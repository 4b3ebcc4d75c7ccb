"""Explaining why a table's rows find no scans, and guessing the options under which they would."""

import re
from collections import defaultdict

from octfl.common.text import counted, shortened, some
from octfl.data.labels.contents import ColumnContents
from octfl.data.labels.dates import days_between
from octfl.data.labels.table import Row, Table
from octfl.data.records import Finding, Scan

_NEAR_DAYS = 45
_EVERY_VISIT = "With 'columns: {visit: null}', a row holds for every visit."


def _pattern_for(patients: set[str], scans: list[Scan]) -> str | None:
    """Build a `path_pattern` from the first path in which one of `patients` stands as a word."""
    for scan in scans:
        for word in re.finditer(r"[^\W_]+", scan.file):
            if word[0] in patients:
                before = re.sub(r"[^\W_]+", "*", scan.file[: word.start()])
                rest = scan.file[word.end() :]
                after = f"{rest[0]}**" if rest else ""
                return f"{before}{{patient}}{after}"
    return None


def _patient_dates_hint(table: Table, unused: list[Row], unlisted: list[Scan]) -> Finding | None:
    """Explain dated rows whose patient has scans without a row."""
    visits = defaultdict(set)
    for scan in unlisted:
        visits[scan.patient].add(scan.visit)
    dated = [row for row in unused if row.visit and row.patient and row.patient in visits]
    if not dated:
        return None
    gaps = []
    for row in dated:
        distances = [days_between(row.visit, visit) for visit in visits[row.patient] if row.visit and visit]
        if distances:
            gaps.append(min(distances))
    subject = f"Some dates under '{table.roles['visit'].name}'"
    days = max((gap for gap in gaps if gap <= _NEAR_DAYS), default=0)
    if days:
        return Finding(
            f"{subject} are up to {counted(days, 'day')} from a scan's; 'visit_within_days' in the reading options "
            "allows that.",
            {"visit_within_days": days},
        )
    if gaps:
        return Finding(f"{subject} fit no scan's. {_EVERY_VISIT}", {})
    return Finding(
        f"{subject} cannot be matched, as the scans have none; 'path_pattern' can give {{visit}}. {_EVERY_VISIT}",
        {"columns": {"visit": None}},
    )


def _folder_date_hint(table: Table, unused: list[Row], unlisted: list[Scan]) -> Finding | None:
    """Explain a dated row whose folder holds scans of another date."""
    row = next((row for row in unused if row.visit and row.file), None)
    if row is None:
        return None
    folder = row.file.rstrip("/") + "/"
    scan = next((scan for scan in unlisted if scan.visit and scan.file.startswith(folder)), None)
    if scan is None:
        return None
    return Finding(
        f"Row {row.number} has {row.visit} under '{table.roles['visit'].name}', and {scan.file} is of {scan.visit}. "
        f"{_EVERY_VISIT}",
        {"columns": {"visit": None}},
    )


def _unknown_eye_hint(table: Table, unused: list[Row], scans: list[Scan], unlisted: list[Scan]) -> Finding | None:
    """Explain rows for one eye of a patient whose scans have none. Dropping the eye must not label the other one."""
    patients = {scan.patient for scan in unlisted if scan.patient and not scan.eye}
    if not any(row.eye and not row.file and row.patient in patients for row in unused):
        return None
    text = "The scans' eye is unknown, so a row for one eye labels none of them; 'path_pattern' can give {eye}."
    eyes = {(row.patient, row.eye) for row in table.rows}
    has_one_eye_each = len(eyes) == len({patient for patient, _ in eyes})
    if not has_one_eye_each or table.header.by_eye or any(scan.eye for scan in scans):
        return Finding(text, {})
    text += " If each patient's scans are all of the eye in their row, set 'columns: {eye: null}'."
    return Finding(text, {"columns": {"eye": None}})


def _loose_ids(patients: set[str]) -> set[str]:
    return {patient.lstrip("0").casefold() for patient in patients}


def likely_cause(table: Table, unused: list[Row], scans: list[Scan], unlisted: list[Scan]) -> Finding | None:
    """Say why the `unused` rows may have found no scan. The `unlisted` scans are those that no row found."""
    date_hint = _patient_dates_hint(table, unused, unlisted) or _folder_date_hint(table, unused, unlisted)
    if date_hint:
        return date_hint
    known_ids = {scan.patient for scan in scans if scan.patient}
    row_ids = {row.patient for row in unused if row.patient and not row.file}
    namesakes = sorted({scan.patient or "" for scan in unlisted if row_ids.intersection(scan.other_ids)})
    if namesakes:
        return Finding(f"Several issuers have given out one id, so write it in full: {some(namesakes)}.", {})
    eye_hint = _unknown_eye_hint(table, unused, scans, unlisted)
    if eye_hint:
        return eye_hint
    if _loose_ids(row_ids - known_ids) & _loose_ids(known_ids):
        return Finding("Some ids differ from the scans' only in leading zeros or letter case, which must agree.", {})
    columns = ColumnContents(table, scans).roles() if len(unlisted) == len(scans) else {}
    if columns:
        role, name = next(iter(columns.items()))
        text = f"The column '{name}' seems to give the {role}; name it under 'columns'."
        return Finding(text, {"columns": {role: name}})
    if row_ids and not all(scan.patient and scan.eye for scan in unlisted):
        pattern = _pattern_for(row_ids - known_ids, unlisted)
        text = "If the paths hold the patient or the eye, say where with 'path_pattern' in the reading options."
        return Finding(text, {"path_pattern": pattern} if pattern else {})
    return None


def side_by_side(rows: list[Row], scans: list[Scan]) -> str:
    """Show how the table names a scan, and how the folder does."""
    row = next((row for row in rows if row.file or row.patient), None)
    if row is None:
        return f"No such row gives a file or patient; the folder has '{scans[0].file}'."
    if row.file:
        return f"Row {row.number} has '{shortened(row.file, 120)}', and the folder has '{scans[0].file}'."
    scan = next((scan for scan in scans if scan.patient == row.patient), scans[0])
    scan_patient = f"'{scan.patient}'" if scan.patient else "no patient"
    in_scan = ", ".join(filter(None, [scan_patient, scan.eye, scan.visit]))
    in_row = ", ".join(filter(None, [f"'{shortened(row.patient or '')}'", row.eye, row.visit]))
    return f"Row {row.number} has the patient {in_row}, and {scan.file} has {in_scan}."
