"""Giving scans their labels and patients, from a table or from their paths, and saying what does not add up."""

import re
from collections import Counter
from pathlib import Path

from octfl.data.labels.classes import ClassNames, likely_typos
from octfl.data.labels.layouts import apply_class_folders, subset_of
from octfl.data.labels.matching import RowIndex
from octfl.data.labels.table import Row, read_table
from octfl.data.options import Reading
from octfl.data.readers.formats import UNUSED_TABLE
from octfl.data.records import Inventory, Scan
from octfl.errors import InputError
from octfl.text import counted, some, two_spellings

_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_MOST_ROWS_NAMED = 20
_MANY_FOLDERS = 15


def _files(scans: list[Scan]) -> str:
    return some(list(dict.fromkeys(scan.file for scan in scans)))


class _TableLabeller:
    def __init__(self, inventory: Inventory, table: Path, reading: Reading) -> None:
        self.inventory = inventory
        self.rows, note = read_table(table, reading)
        inventory.notes.append(note)
        names = ClassNames((row.label for row in self.rows if row.label), reading)
        self.classes: dict[str | None, str | None] = {None: None}
        for row in self.rows:
            if row.label and row.label not in self.classes:
                self.classes[row.label] = names.of_cell(row.label, f"{table}, row {row.number}")
        self.index = RowIndex(self.rows, inventory)
        self.patients = self.index.patients()
        self.used: set[int] = set()
        self.unlisted: list[Scan] = []
        self.conflicts: list[tuple[int, ...]] = []

    def _describe(self, scan: Scan, rows: list[Row]) -> None:
        """Take the patient, eye and subset from the rows that name the scan's path."""
        scan.patient = next((row.patient for row in rows if row.patient), scan.patient)
        scan.subset = next(filter(None, (subset_of(row.split) for row in rows if row.split)), scan.subset)
        if not scan.eye and len(eyes := {row.eye for row in rows} - {None}) == 1:
            scan.eye = eyes.pop()
        if not scan.patient and (top := scan.file.partition("/")[0]) in self.patients:
            scan.patient = top

    def label(self, scan: Scan) -> None:
        levels = self.index.by_path(scan)
        named = [row for rows, _ in levels for row in rows]
        self._describe(scan, named)
        if self.patients:
            levels += self.index.by_patient(scan)
        if not levels:
            self.unlisted.append(scan)
            return
        self.used.update(row.number for rows, _ in levels for row in rows)
        deciding, kind = levels[0]
        if len({self.classes[row.label] for row in deciding}) > 1:
            self.conflicts.append(tuple(row.number for row in deciding))
        elif len({row.patient for row in named} - {None}) > 1:
            self.conflicts.append(tuple(sorted({row.number for row in named if row.patient})))
        elif label := self.classes[deciding[0].label]:
            scan.label, scan.row, scan.inherited = label, deciding[0].number, kind

    def _hint(self, unused: list[Row]) -> str:
        """Suggest why rows for patients may have found no scan."""
        patients = {scan.patient for scan in self.inventory.scans if scan.patient}
        wanted = {row.patient for row in unused if row.patient and not row.file}
        if {p.lstrip("0").casefold() for p in wanted - patients} & {p.lstrip("0").casefold() for p in patients}:
            return " Some ids differ from the scans' only in leading zeros or letter case, which must agree."
        if wanted and any(not (scan.patient and scan.eye) for scan in self.unlisted):
            return " If the paths hold the patient or the eye, say where with 'path_pattern' in the reading options."
        return ""

    def report(self) -> None:
        inventory, problems = self.inventory, self.inventory.problems
        unused = [row for row in self.rows if row.number not in self.used]
        if not self.used:
            raise InputError(
                f"No row of {inventory.table} names a scan in {inventory.folder}. Give each file's path from that "
                f"folder, or each patient's id as the scans have it.{self._hint(unused)}"
            )
        for row in unused:
            refused = row.number in self.index.of_refused_files
            inventory.unused_rows[row.number] = "its file was refused" if refused else "it names no scan"
        if orphans := [row.number for row in unused if row.number not in self.index.of_refused_files]:
            problems.append(
                f"{counted(len(orphans), 'row')} of the table matched no scan (rows {some(orphans, _MOST_ROWS_NAMED)})."
                f" Correct the file, frame, patient or eye, or remove the row.{self._hint(unused)}"
            )
        if self.unlisted:
            problems.append(
                f"{counted(len(self.unlisted), 'scan')} had no row in the table, and so no label: "
                f"{_files(self.unlisted)}. Add rows."
            )
        if self.conflicts:
            sets = [" and ".join(map(str, rows)) for rows in dict.fromkeys(self.conflicts)]
            inventory.unused_rows |= {n: "it disagrees with another row" for rows in self.conflicts for n in rows}
            problems.append(
                f"{counted(len(self.conflicts), 'scan')} had rows that disagree, and so no label (rows "
                f"{some(sets, _MOST_ROWS_NAMED)}). Keep one row for each."
            )
        if rounded := [row.number for row in self.rows if row.patient and _ROUNDED.fullmatch(row.patient)]:
            problems.append(
                f"A spreadsheet has rounded the patient ids in rows {some(rounded)} (as in 1.23E+11), which can "
                "merge patients. Format that column as text and enter them again."
            )


def _label_from_table(inventory: Inventory, table: Path, reading: Reading) -> None:
    labeller = _TableLabeller(inventory, table, reading)
    for scan in inventory.scans:
        scan.label = None
        labeller.label(scan)
    labeller.report()
    if not any(row.label for row in labeller.rows):
        inventory.problems.append("The table's label column is empty. Fill it in, or name another under 'columns'.")
    for typo, meant in likely_typos(inventory.class_counts()).items() if reading.classes is None else ():
        rows = sorted({scan.row or 0 for scan in inventory.scans if scan.label == typo})
        inventory.problems.append(
            f"'{typo}' (rows {some(rows)}) counts as a class of its own, but may be a slip for '{meant}'. Correct it, "
            "or list the true classes under 'classes' in the reading options."
        )


def _label_from_folders(inventory: Inventory, reading: Reading) -> None:
    own = all(scan.label for scan in inventory.scans)
    inventory.notes.append("Labels are the data set's own." if own else "Labels are the names of the class folders.")
    apply_class_folders(inventory.scans)
    if loose := [scan for scan in inventory.scans if scan.label is None]:
        inventory.problems.append(
            f"{counted(len(loose), 'scan')} had no class folder, and so no label: {_files(loose)}. Use one folder for "
            "each class, or add labels.csv."
        )
    names, classes = ClassNames((), reading), dict[str, str | None]()
    for scan in inventory.scans:
        if scan.label is not None:
            if scan.label not in classes:
                classes[scan.label] = names.of_folder(scan.label, str(inventory.folder / scan.file))
            scan.label = classes[scan.label]
    if twins := two_spellings(inventory.class_counts()):
        raise InputError(
            f"{inventory.folder} has the folders '{twins[0]}' and '{twins[1]}', two spellings of one class. Merge "
            "them, or map one under 'spellings' in the reading options."
        )
    if len(classes) > _MANY_FOLDERS:
        inventory.problems.append(
            f"Each of {len(classes)} folders counts as a class. If they are patients or visits, add labels.csv."
        )
    tables = [item.file for item in inventory.left_out if item.reason == UNUSED_TABLE]
    if tables := [file for file in tables if re.search("label|grad|diagnos", file.rpartition("/")[2], re.IGNORECASE)]:
        inventory.problems.append(
            f"The labels are not taken from {some(tables)}. If they should be, name the table with --labels or "
            "'labels', or give the folder that holds it."
        )


def _report_patients(inventory: Inventory) -> None:
    scans = inventory.scans
    remedy = "Add a 'patient' column to the label table, or set 'path_pattern' in the reading options."
    if alone := sum(scan.patient is None for scan in scans):
        outcome = "is impossible" if alone == len(scans) else "can leak"
        inventory.problems.append(
            f"{counted(alone, 'scan')} had no patient id, so a split by patient {outcome}: each volume or picture "
            f"stands alone. {remedy}"
        )
    elif len({scan.patient for scan in scans}) == 1 and len({scan.volume or scan.file for scan in scans}) > 2:
        inventory.problems.append(f"Every scan has the same patient id, so a split by patient is impossible. {remedy}")


def assign_labels(inventory: Inventory, reading: Reading) -> None:
    """Fill in each scan's label, and what the table adds about its patient and eye."""
    if inventory.table:
        _label_from_table(inventory, inventory.table, reading)
    else:
        _label_from_folders(inventory, reading)
    for kind, count in Counter(scan.inherited for scan in inventory.scans if scan.label and scan.inherited).items():
        inventory.notes.append(f"{counted(count, 'scan')} inherited the label of a whole {kind}.")
    _report_patients(inventory)
