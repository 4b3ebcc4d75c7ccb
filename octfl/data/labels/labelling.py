"""Giving scans their labels and patients, from a table or from their paths, and saying what does not add up."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from octfl.common.text import counted, some, whole
from octfl.data.labels.classes import ClassNames, likely_typos
from octfl.data.labels.folders import label_from_folders
from octfl.data.labels.matching import Claim, RowIndex
from octfl.data.labels.mismatches import columns_by_content, explain, side_by_side
from octfl.data.labels.patients import Guess, report_patients
from octfl.data.labels.table import NoHeader, Row, Table, read_table
from octfl.data.labels.widening import Reach, doubts, unconfirmed
from octfl.data.options import Reading, Role, Unsettled
from octfl.data.records import Inventory, Scan

_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_MOST_ROWS_NAMED = 20
_STILL_USED = "Only sage and concord-fast use such scans."


def _read(inventory: Inventory, path: Path, reading: Reading) -> Table:
    """Read the table. An id such as `101.0` is the patient 101, unless a scan has it just so."""
    try:
        table = read_table(path, reading)
    except NoHeader as error:
        if error.likeliest and (columns := columns_by_content(error.likeliest, inventory.scans)):
            error.options = {"columns": columns}
        raise
    patients = {scan.patient for scan in inventory.scans}
    floats = {p: whole(p) for p in {row.patient for row in table.rows} - patients if p and whole(p) != p}
    rows = [replace(row, patient=floats[row.patient]) if row.patient in floats else row for row in table.rows]
    return table._replace(rows=rows)


class _TableLabeller:
    def __init__(self, inventory: Inventory, table: Table, reading: Reading) -> None:
        self.inventory, self.table, self.reading = inventory, table, reading
        self.names = ClassNames((row.label for row in table.rows if row.label), reading, mapped=table.header.own_export)
        self.classes: dict[str | None, str | None] = {None: None}
        for row in table.rows:
            if row.label and row.label not in self.classes:
                self.classes[row.label] = self.names.of_cell(row.label, f"{inventory.table}, row {row.number}")
        self.index = RowIndex(table.rows, inventory, reading.visit_within_days)
        self.unlisted: list[Scan] = []
        self.lacking: dict[Role, set[str]] = {
            "eye": {scan.file for scan in inventory.scans if not scan.eye},
            "visit": {scan.file for scan in inventory.scans if not scan.visit},
        }
        self.conflicts: Counter[tuple[Claim, ...]] = Counter()

    def _describe(self, named: list[list[Claim]]) -> None:
        """Take the patient, eye, visit and subset from the rows that name each scan's path.

        A volume is of one patient, so a row for one of its frames speaks for those that have no word on it.
        """
        scans, in_table = self.inventory.scans, self.index.patients()
        patients = [next((claim.patients[0] for claim in claims if claim.patients), None) for claims in named]
        of_volume = defaultdict(set)
        for scan, patient in zip(scans, patients, strict=True):
            if patient and scan.volume:
                of_volume[scan.volume].add(patient)
        for scan, claims, patient in zip(scans, named, patients, strict=True):
            shared = of_volume.get(scan.volume or "", set())
            scan.patient = patient or (min(shared) if len(shared) == 1 else scan.patient or self.index.owner(scan))
            if not scan.patient and (top := scan.file.partition("/")[0]) in in_table:
                scan.patient = top
            scan.subset = next((claim.subset for claim in claims if claim.subset), scan.subset)
            if not scan.eye and len(eyes := set[str]().union(*(claim.eyes for claim in claims))) == 1:
                scan.eye = eyes.pop()
            if not scan.visit and claims and len(claims[0].visits) == 1:
                scan.visit = min(claims[0].visits)

    def match(self) -> None:
        """Hand each scan to the narrowest rows that are about it."""
        named = [self.index.by_path(scan) for scan in self.inventory.scans]
        self._describe(named)
        for scan, by_path in zip(self.inventory.scans, named, strict=True):
            if not (claims := by_path + self.index.by_patient(scan)):
                self.unlisted.append(scan)
            elif len({patient for claim in by_path for patient in claim.patients[:2]}) > 1:
                self.conflicts[tuple(claim for claim in by_path if claim.patients)] += 1
            else:
                claims[0].scans.append(scan)

    def _deciding(self, claim: Claim) -> Row | None:
        """Choose the row that gives the label. A blank one disagrees with nothing, unless it is for the other eye."""
        rows = claim.rows if len(claim.eyes) > 1 else [row for row in claim.rows if row.label]
        if len({self.classes[row.label] for row in rows}) > 1:
            self.conflicts[claim,] += len(claim.scans)
            return None
        return rows[0] if rows and self.classes[rows[0].label] else None

    def label(self) -> None:
        """Label the scans. Rows that label several of them wait until every doubt about them is settled."""
        claims = [claim for claim in self.index.claims.values() if claim.scans]
        deciding = {claim: row for claim in claims if (row := self._deciding(claim))}
        scans_of: dict[Row, list[Scan]] = defaultdict(list)
        for claim, row in deciding.items():
            scans_of[row] += claim.scans
        reach: Reach = list(scans_of.items())
        disputed = [
            (row, [*c.scans[:1], *c.scans[1:][-1:]])
            for c in claims
            if (c,) in self.conflicts
            for row in c.rows
            if row.label
        ]
        for doubt, options in doubts(self.table, self.reading, reach + disputed):
            self.inventory.ask(f"{doubt} Until then, such rows label nothing.", **options)
            self.inventory.unsettled.append(doubt)
        self.inventory.problems += unconfirmed(reach, self.lacking)
        for claim, row in deciding.items():
            if not self.inventory.unsettled or (row.file and len(scans_of[row]) == 1):
                for scan in claim.scans:
                    scan.label, scan.row, scan.inherited = self.classes[row.label], row.number, claim.kind
        for claim in claims:
            for row in claim.rows:
                self.inventory.scans_of_rows.setdefault((row.number, row.side), []).append(claim.scans)

    def _report_unused(self) -> None:
        inventory, used = self.inventory, {row.number for claim in self.index.claims.values() for row in claim.rows}
        unused = [row for row in self.table.rows if row.number not in used]
        if not used and not self.table.rows and self.table.header.from_redcap:
            return
        hint, options = explain(self.table, unused, inventory.scans, self.unlisted) if unused else ("", {})
        if not used:
            raise Unsettled(
                f"No row of {inventory.table} names a scan in {inventory.folder}. "
                f"{side_by_side(unused, inventory.scans)} Give each file's path from that folder, or each patient's "
                f"id as the scans have it.{hint}",
                **options,
            )
        for row in unused:
            refused = row.number in self.index.of_refused_files
            inventory.unused_rows[row.number] = "its file was refused" if refused else "it names no scan"
        if orphans := sorted({row.number for row in unused} - self.index.of_refused_files):
            inventory.ask(
                f"{counted(len(orphans), 'row')} of the table matched no scan (rows {some(orphans, _MOST_ROWS_NAMED)})."
                f" {side_by_side(unused, self.unlisted or inventory.scans)} Correct the file, frame, patient, eye "
                f"or date, or remove the row.{hint}",
                **options,
            )

    def _report_conflicts(self) -> None:
        sets = {
            tuple(sorted({row.number for claim in claims for row in claim.rows})): None for claims in self.conflicts
        }
        self.inventory.unused_rows |= {n: "it disagrees with another row" for rows in sets for n in rows}
        shown = [
            " and ".join(map(str, rows)) if len(rows) < 6 else f"{rows[0]} and {len(rows) - 1} more" for rows in sets
        ]
        self.inventory.problems.append(
            f"{counted(self.conflicts.total(), 'scan')} had rows that disagree, and so no label (rows "
            f"{some(shown, _MOST_ROWS_NAMED)}). Keep one row for each."
        )

    def report_rows(self) -> None:
        """Name the rows that find no scan or disagree."""
        self._report_unused()
        if self.unlisted and "label" in self.table.roles:
            self.inventory.problems.append(
                f"{counted(len(self.unlisted), 'scan')} had no row in the table, and so no label: "
                f"{some(list(dict.fromkeys(scan.file for scan in self.unlisted)))}. {_STILL_USED} "
                "To label them, add rows."
            )
        if self.conflicts:
            self._report_conflicts()
        if rounded := [row.number for row in self.table.rows if row.patient and _ROUNDED.fullmatch(row.patient)]:
            self.inventory.problems.append(
                f"A spreadsheet has rounded the patient ids in rows {some(rounded)} (as in 1.23E+11), which can "
                "merge patients. Format that column as text and enter them again."
            )

    def report_classes(self) -> None:
        """Name the labels that may be no classes."""
        inventory, counts = self.inventory, self.inventory.class_counts()
        self.names.report(inventory)
        if not any(row.label for row in self.table.rows):
            inventory.problems.append(
                f"The table's label column is empty. {_STILL_USED} To label them, fill it in, or name another column "
                "under 'columns'."
            )
        if self.reading.classes is not None:
            return
        if self.table.header.from_redcap and (
            codes := [c for c in counts if c.isdigit() and not self.names.is_listed(c)]
        ):
            inventory.problems.append(
                f"The classes {some(codes)} are REDCap's codes. To give them their names, put the project's data "
                "dictionary beside the table, or map them under 'spellings' in the reading options."
            )
        for typo, meant in likely_typos(counts).items():
            rows = sorted({scan.row or 0 for scan in inventory.scans if scan.label == typo})
            inventory.ask(
                f"'{typo}' (rows {some(rows)}) counts as a class of its own, but may be a slip for '{meant}'. Correct "
                "it, or list the true classes under 'classes' in the reading options.",
                spellings={typo: meant},
            )


def _label_from_table(inventory: Inventory, table: Table, reading: Reading) -> None:
    inventory.notes.append(table.note)
    labeller = _TableLabeller(inventory, table, reading)
    labeller.match()
    if "label" not in table.roles:
        labeller.report_rows()
        label_from_folders(inventory, reading)
        return
    for scan in inventory.scans:
        scan.label = None
    labeller.label()
    if told := sum(scan.file in labeller.lacking["eye"] for scan in inventory.scans if scan.eye):
        inventory.notes.append(f"Only the table gives the eye of {counted(told, 'scan')}.")
    labeller.report_rows()
    labeller.report_classes()


def assign_labels(inventory: Inventory, reading: Reading, guesses: dict[str, Guess]) -> None:
    """Fill in each scan's label, and what the table adds about it. `guesses` are the patients taken from names."""
    table = _read(inventory, inventory.table, reading) if inventory.table else None
    if table:
        _label_from_table(inventory, table, reading)
    else:
        label_from_folders(inventory, reading)
    for kind, count in Counter(scan.inherited for scan in inventory.scans if scan.label and scan.inherited).items():
        inventory.notes.append(f"{counted(count, 'scan')} inherited the label of a whole {kind}.")
    report_patients(inventory, guesses, {row.patient for row in table.rows if row.patient} if table else ())
