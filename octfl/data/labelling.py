"""Giving scans their labels and patients, from a table or from the folders."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from octfl.data.records import Inventory, Scan
from octfl.data.table import Row, read_table
from octfl.errors import InputError
from octfl.text import fold, some

_PATIENT_IN_NAME = re.compile(r"[^/]+-([^-/]+)-[0-9]+\.\w+$")
_SUBSETS = {"train", "test", "val"}


def _loose(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").casefold()


def _tails(path: str) -> list[str]:
    """`a/b/c`, `b/c`, `c`."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return ["/".join(parts[i:]) for i in range(len(parts))]


class _FileFinder:
    """Finds the file that a row means: exactly if possible, else whatever its case, extension or root."""

    def __init__(self, files: Iterable[str]) -> None:
        self.files = set(files)
        self.whole: dict[str, set[str]] = defaultdict(set)
        self.ending: dict[str, set[str]] = defaultdict(set)

    def _index(self) -> None:
        for file in self.files:
            for name in {_loose(file), re.sub(r"\.\w+$", "", _loose(file))}:
                self.whole[name].add(file)
                for tail in _tails(name):
                    self.ending[tail].add(file)

    def find(self, name: str) -> set[str]:
        for exact in (name, name.replace("\\", "/")):
            if exact in self.files:
                return {exact}
        if not self.whole:
            self._index()
        tails = _tails(_loose(name)) or [""]
        found = self.whole.get(tails[0]) or self.ending.get(tails[0])
        return found or next((self.whole[tail] for tail in tails if tail in self.whole), set())


def _rows_by_scan(rows: list[Row], inventory: Inventory) -> dict[tuple[str, int | None], list[Row]]:
    frames = Counter(scan.file for scan in inventory.scans)
    finder = _FileFinder([*frames, *(item.file for item in inventory.left_out if item.refused)])
    matched, orphans = defaultdict(list), []
    for row in rows:
        files = sorted(finder.find(row.file))
        if len(files) > 1:
            raise InputError(
                f"{inventory.table}, row {row.number}: the name fits several files ({some(files)}). "
                "Give the path from the data folder."
            )
        if not files or (row.frame or 1) > frames.get(files[0], row.frame or 1):
            orphans.append(row.number)
        else:
            matched[files[0], row.frame].append(row)
    if not matched:
        raise InputError(
            f"No row of {inventory.table} names a scan in {inventory.folder}. Give each file's path from that folder."
        )
    if orphans:
        inventory.problems.append(
            f"{len(orphans)} rows of the table name no scan (rows {some(orphans)}). Correct or remove them."
        )
    return matched


def _label_from_table(inventory: Inventory, table: Path, spellings: Mapping[str, str]) -> None:
    rows, note = read_table(table)
    inventory.notes.append(note)
    names = dict(spellings)
    for spelling, _ in sorted(Counter(r.label for r in rows if r.label).items(), key=lambda i: (-i[1], i[0])):
        names.setdefault(fold(spelling), spelling)  # the commonest spelling stands for the others
    matched = _rows_by_scan(rows, inventory)
    unlisted, conflicts = [], []
    for scan in inventory.scans:
        own, whole_file = matched.get((scan.file, scan.frame), []), matched.get((scan.file, None), [])
        deciding = own or whole_file
        labels = {names[fold(row.label)] if row.label else None for row in deciding}
        patients = {row.patient for row in own + whole_file if row.patient}
        if not deciding:
            unlisted.append(scan.file)
        elif len(labels) > 1 or len(patients) > 1:
            conflicts.append(" and ".join(str(row.number) for row in own + whole_file))
        else:
            scan.label, scan.row = labels.pop(), deciding[0].number
            scan.patient = patients.pop() if patients else scan.patient
    if unlisted:
        inventory.problems.append(
            f"{len(unlisted)} scans have no row in the table and stay unlabelled: "
            f"{some(list(dict.fromkeys(unlisted)))}. Add rows for them."
        )
    if conflicts:
        inventory.problems.append(
            f"{len(conflicts)} scans have rows that disagree and stay unlabelled (rows "
            f"{some(list(dict.fromkeys(conflicts)))}). Keep one row for each."
        )
    if mangled := [row.number for row in rows if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", row.patient or "")]:
        inventory.problems.append(
            f"A spreadsheet has rounded the patient ids in rows {some(mangled)} (as in 1.23E+11), which can "
            "merge patients. Format that column as text and enter them again."
        )


def _label_from_folders(inventory: Inventory, spellings: Mapping[str, str]) -> None:
    tops = {scan.file.split("/")[0].lower() for scan in inventory.scans if "/" in scan.file}
    depth = 1 if tops and tops <= _SUBSETS else 0
    inventory.notes.append("Labels are the names of the class folders.")
    for scan in inventory.scans:
        folders = scan.file.split("/")[depth:-1]
        if folders:
            name = unicodedata.normalize("NFC", folders[0]).strip()
            scan.label = spellings.get(fold(name), name)
    if loose := [scan.file for scan in inventory.scans if scan.label is None]:
        inventory.problems.append(
            f"{len(loose)} scans are in no class folder and stay unlabelled: {some(loose)}. Move them into "
            "one, or add labels.csv."
        )
    if twins := two_spellings(inventory.class_counts()):
        raise InputError(
            f"{inventory.folder} has the folders '{twins[0]}' and '{twins[1]}', two spellings of one class. Merge them."
        )


def two_spellings(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two names that differ only in case, spacing or word separators."""
    seen: dict[str, str] = {}
    for name in names:
        if seen.setdefault(fold(name), name) != name:
            return seen[fold(name)], name
    return None


def _patient_from_name(scan: Scan) -> str | None:
    match = _PATIENT_IN_NAME.search(scan.file)
    return match[1] if match else None


def assign_labels(inventory: Inventory, spellings: Mapping[str, str]) -> None:
    """Fill in each scan's label and patient. `spellings` maps the site's class names to the study's."""
    folded = {fold(name): name for name in spellings.values()} | {fold(k): v for k, v in spellings.items()}
    if inventory.table:
        _label_from_table(inventory, inventory.table, folded)
    else:
        _label_from_folders(inventory, folded)
    for scan in inventory.scans:
        scan.patient = scan.patient or _patient_from_name(scan)
    if alone := sum(scan.patient is None for scan in inventory.scans):
        inventory.problems.append(
            f"{alone} scans have no patient id, so each file stands alone and a split by patient can leak. "
            "Add a 'patient' column to labels.csv."
        )
