"""Telling what a table's columns hold by comparing their cells with the data folder, where the headers do not say."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

from octfl.common.text import fold, shortened, some, whole
from octfl.data.labels import redcap
from octfl.data.labels.headers import JOINER, TICKS, Column
from octfl.data.labels.matching import LoosePaths
from octfl.data.labels.table import NoHeader, Table
from octfl.data.labels.vocabulary import is_diagnosis, names_a_finding
from octfl.data.options import Unsettled
from octfl.data.records import Scan

_SAMPLED_ROWS = 500
_LIKE_A_LABEL = re.compile(r"diagnos|grad(e|ing)\b|label|class|dx|finding|patholog|categor", re.IGNORECASE)


def _form(cell: str) -> str | None:
    """Reduce a name to what its neighbours share: its extension, or else all but its digits, if it has any."""
    extension = re.search(r"\.[a-z][a-z0-9]{1,3}$", cell.lower())
    if extension:
        return extension[0]
    return re.sub(r"[0-9]+", "0", cell) if re.search(r"[0-9]", cell) else None


class ColumnContents:
    """A sample of a table's rows, beside the files and patients that its cells could name."""

    def __init__(self, table: Table, scans: list[Scan]) -> None:
        self._table = table
        self._rows = [row for _, row in islice(table.cells(), _SAMPLED_ROWS)]
        self._columns = [column for column in table.header.columns if column.name]
        self._files = LoosePaths({scan.file for scan in scans}, optional_extension=True)
        self._folders = LoosePaths({scan.folder for scan in scans if "/" in scan.folder}, optional_extension=False)
        self._patients = {scan.patient for scan in scans if scan.patient}
        self._top_folders = {scan.file.partition("/")[0] for scan in scans if not scan.patient}

    def _is_path(self, cell: str) -> bool:
        if not cell or whole(cell) in self._patients:
            return False
        has_folders = "/" in cell or "\\" in cell
        return len(self._files.find(cell)) == 1 or (has_folders and len(self._folders.find(cell)) == 1)

    def _is_patient(self, cell: str, *, by_folder: bool = True) -> bool:
        if whole(cell) in self._patients:
            return True
        return by_folder and whole(cell) in self._top_folders and not names_a_finding(cell)

    def _cells(self, column: Column) -> set[str]:
        return {column.cell(row) for row in self._rows}

    def header_as_data(self) -> str | None:
        """Find a cell of the supposed header that names a scan or a patient, as the cells below it do.

        Its own scan may be missing, so it is enough that it has their form.
        """
        for column in self._columns:
            for fits in (self._is_path, self._is_patient):
                below = list(filter(fits, self._cells(column)))
                if fits(column.name) and (below or not self._rows):
                    return column.name
                if _form(column.name) in set(map(_form, below)) - {None}:
                    return column.name
        return None

    def _ticked_rows(self, column: Column) -> set[int]:
        """Find the rows that tick a column. One that holds anything but ticks has none."""
        cells = [column.cell(row) for row in self._rows]
        ticked = {number for number, cell in enumerate(cells) if redcap.is_ticked(cell)}
        return ticked if all(fold(cells[number]) in TICKS for number in ticked) else set()

    def class_columns(self) -> tuple[list[str], bool]:
        """Name the columns that each tick one class, and tell whether no row has several ticks among them."""
        in_use = [column for columns in self._table.header.candidates.values() for column in columns]
        ticks = {column.name: self._ticked_rows(column) for column in self._columns if column not in in_use}
        names = [name for name, rows in ticks.items() if rows]
        findings = list(filter(names_a_finding, names))
        ticked = {row for name in findings for row in ticks[name]}
        if len(findings) > 1:  # a column such as `female` cuts across them
            names = [name for name in names if name in findings or ticked.isdisjoint(ticks[name])]
        counts = Counter(row for name in names for row in ticks[name])
        is_exclusive = counts.total() == len(counts)
        are_classes = len(findings) > 1 or (len(names) > 1 and is_exclusive)
        return names if are_classes else [], is_exclusive

    def roles(self) -> dict[str, str]:
        """Guess the column of each role that has none or a wrong one. No column gets two roles."""
        candidates = self._table.header.candidates
        best: dict[str, str] = {}
        tests = {
            "file": self._is_path,
            "patient": lambda cell: self._is_patient(cell, by_folder="file" not in best),
            "label": is_diagnosis,
        }
        for role, fits in tests.items():
            free = [column for column in self._columns if column.name not in best.values()]
            hits = Counter({column.name: sum(map(fits, self._cells(column))) for column in free})
            if role == "label":
                hits.update(column.name for column in free if _LIKE_A_LABEL.search(" ".join(column.names)))
            if hits.total():
                best[role] = hits.most_common(1)[0][0]
        if "label" in candidates:
            best.pop("label", None)
        in_use = {columns[0].name for columns in candidates.values()}
        return {role: name for role, name in best.items() if name not in in_use}


def explained(error: NoHeader, path: Path, scans: list[Scan]) -> Unsettled:
    """Say what a table without a usable header holds, with the options that would read it."""
    table = error.likeliest
    if table is None:
        return error
    contents = ColumnContents(table, scans)
    cell = contents.header_as_data()
    if cell:
        return Unsettled(
            f"{path} has no header row: row {table.top} already names '{shortened(cell)}'. Add a first row that heads "
            "the columns 'label', and 'file' or 'patient'."
        )
    columns = contents.roles()
    has_label = "label" in table.header.candidates or "label" in columns
    classes, is_exclusive = ([], False) if has_label else contents.class_columns()
    if not classes:
        return Unsettled(str(error), columns=columns) if columns else error
    opening = f"{path} has one column for each class: {some(classes, 12)}."
    if not is_exclusive:
        return Unsettled(f"{opening} Some rows tick several, and a scan has one label. Add a column 'label' with it.")
    label = JOINER.join(classes)
    message = f"{opening} To read them as one label, put 'columns: {{label: {label}}}' in the reading options."
    return Unsettled(message, columns=columns | {"label": label})
