"""Finding the rows of a label table that are about each scan."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from octfl.common.errors import InputError
from octfl.common.text import some, whole
from octfl.data.grouping import distinct, first, only
from octfl.data.labels.dates import days_between
from octfl.data.labels.table import Row
from octfl.data.labels.vocabulary import subset_of
from octfl.data.records import Inventory, Scan

Target = tuple[str, int | None]
"""What a row can name: a file, folder or volume, and a frame of it or None."""


def _suffixes(path: str) -> list[str]:
    """List a path's suffixes, such as `a/b/c`, `b/c` and `c`, in one letter case."""
    normalised = unicodedata.normalize("NFC", path).replace("\\", "/").casefold()
    parts = [part for part in normalised.split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))] or [""]


def _folders(file: str) -> Iterator[str]:
    """Yield the folders that hold a file, innermost first."""
    while file := file.rpartition("/")[0]:
        yield file


def _volumes(scan: Scan) -> list[str]:
    """List the names of a scan's volume: its own, and that of both eyes' if the two came as one."""
    if not scan.volume:
        return []
    return distinct([scan.volume, scan.volume.removesuffix(f"#{scan.eye}")])


class LoosePaths:
    """An index that finds a path whatever its letter case and slashes, and with more or fewer leading folders."""

    def __init__(self, paths: Iterable[str], *, optional_extension: bool) -> None:
        self._by_whole_path: dict[str, set[str]] = defaultdict(set)
        self._by_suffix: dict[str, set[str]] = defaultdict(set)
        for path in paths:
            names = {path, re.sub(r"\.[A-Za-z]\w*$", "", path)} if optional_extension else {path}
            for name in names:
                whole_path, *suffixes = _suffixes(name)
                self._by_whole_path[whole_path].add(path)
                for suffix in suffixes:
                    self._by_suffix[suffix].add(path)

    def find(self, name: str) -> set[str]:
        """Find the paths that equal `name`, or else end in it, or else that it ends in."""
        whole_name, *suffixes = _suffixes(name)
        return (
            self._by_whole_path.get(whole_name)
            or self._by_suffix.get(whole_name)
            or first(self._by_whole_path.get(suffix) for suffix in suffixes)
            or set()
        )


class _PathResolver:
    """Finds the file, folder or volume of an inventory that a table's cell names."""

    def __init__(self, inventory: Inventory) -> None:
        self.refused_files = {item.file for item in inventory.left_out if item.refused}
        self.files = {*inventory.frames, *inventory.described_by, *self.refused_files}
        self._inventory = inventory
        self._files_by_uid = {scan.uid: scan.file for scan in inventory.scans if scan.uid}

    @cached_property
    def _containers(self) -> set[str]:
        """The folders, and the volumes that are no file."""
        folders = {folder for file in self.files for folder in _folders(file)}
        volumes = {name for scan in self._inventory.scans for name in _volumes(scan)}
        return (folders | volumes) - self.files

    @cached_property
    def _loose_files(self) -> LoosePaths:
        return LoosePaths(self.files, optional_extension=True)

    @cached_property
    def _loose_containers(self) -> LoosePaths:
        return LoosePaths(self._containers, optional_extension=False)

    def _find_loosely(self, name: str) -> set[str]:
        return self._loose_files.find(name) or self._loose_containers.find(name)

    def resolve(self, row: Row) -> str | None:
        """Match the row's file exactly, or else loosely if only one path fits."""
        name = row.file.replace("\\", "/")
        for exact in (row.file, name, self._files_by_uid.get(name)):
            if exact in self.files:
                return exact
        if name.rstrip("/") in self._containers:
            return name.rstrip("/")
        found = self._find_loosely(name) or self._find_loosely(whole(name))
        if len(found) > 1:
            raise InputError(
                f"{self._inventory.table}, row {row.number}: the name fits several files or folders "
                f"({some(sorted(found))}). Give the path from the data folder."
            )
        return only(found)


@dataclass(eq=False)
class RowGroup:
    """The rows that name one target or patient and hold for one eye at one visit, summarised once for all its scans.

    Attributes:
        scope: What the rows name, as `Scan.inherited` has it.
        scans: The scans for which no narrower rows were found.
    """

    rows: list[Row]
    scope: str | None
    scans: list[Scan] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.patients = distinct(row.patient for row in self.rows if row.patient)
        self.eyes = {row.eye for row in self.rows if row.eye}
        self.visits = {row.visit for row in self.rows if row.visit}
        self.subset = first(subset_of(row.split) for row in self.rows if row.split)


class RowIndex:
    """A table's rows, by the file, folder or patient that each names.

    Attributes:
        groups: Every group of rows that a scan has been looked up in.
    """

    def __init__(self, rows: list[Row], inventory: Inventory, within_days: int) -> None:
        self.groups: dict[tuple[object, ...], RowGroup] = {}
        self.rows_of_refused_files: set[int] = set()
        self._scans = inventory.scans
        self._frames = inventory.frames
        self._within_days = within_days
        self._has_dates = any(row.visit for row in rows)
        self._by_target: dict[Target, list[Row]] = defaultdict(list)
        self._by_patient: dict[str, list[Row]] = defaultdict(list)
        resolver = _PathResolver(inventory)
        paths: dict[str, str | None] = {}
        for row in rows:
            if row.file:
                if row.file not in paths:
                    paths[row.file] = resolver.resolve(row)
                path = paths[row.file]
                if path:
                    self._by_target[path, row.frame].append(row)
                if path in resolver.refused_files:
                    self.rows_of_refused_files.add(row.number)
            elif row.patient:
                self._by_patient[row.patient].append(row)
        self._names_folders = any(path not in resolver.files for path, _ in self._by_target)

    def has_patient(self, patient: str) -> bool:
        """Tell whether the patient has rows that name no file."""
        return patient in self._by_patient

    def _targets(self, scan: Scan) -> Iterator[tuple[Target, str | None]]:
        """Yield each way in which a row can name the scan, narrowest first, with its scope."""
        yield (scan.file, scan.frame), None
        volumes = [name for name in _volumes(scan) if name != scan.file]
        for volume in volumes:
            if volume.startswith(f"{scan.file}#"):  # one series of the file
                yield (volume, None), "volume"
        file_is_volume = scan.volume and (scan.volume.startswith(scan.file) or self._frames[scan.file] > 1)
        yield (scan.file, None), "volume" if file_is_volume else None
        if scan.listed:
            yield scan.listed, None
        for volume in volumes:
            yield (volume, None), "volume"
        if scan.listed:
            xml, _ = scan.listed
            yield (xml, None), "volume"
        if self._names_folders:
            for folder in _folders(scan.file):
                yield (folder, None), "folder"

    @cached_property
    def _visits_by_target(self) -> dict[Target, set[str]]:
        visits = defaultdict(set)
        for scan in self._scans:
            for target, _ in self._targets(scan):
                if scan.visit and target in self._by_target:
                    visits[target].add(scan.visit)
        return visits

    @cached_property
    def _visits_by_patient(self) -> dict[str | None, set[str]]:
        visits = defaultdict(set)
        for scan in self._scans:
            if scan.visit:
                visits[scan.patient].add(scan.visit)
        return visits

    @cached_property
    def _folders_with_known_eyes(self) -> set[str]:
        """The folders in which some scan's eye is known. `by_path` asks before the table adds any."""
        files = {scan.file for scan in self._scans if scan.eye}
        return {folder for file in files for folder in _folders(file)}

    @cached_property
    def _patient_by_target(self) -> dict[Target, str | None]:
        return {target: only({row.patient for row in rows if row.patient}) for target, rows in self._by_target.items()}

    def _at_visit(self, rows: list[Row], visit: str | None, visit_count: int) -> list[Row]:
        """Select the rows of the nearest date. A row without a date holds only where there is at most one visit."""
        dates = {row.visit for row in rows if row.visit}
        distances = {date: days_between(date, visit) for date in dates} if visit else {}
        nearest = min([self._within_days, *distances.values()])
        dated = [row for row in rows if row.visit and distances.get(row.visit) == nearest]
        if dated or visit_count > 1:
            return dated
        return [row for row in rows if not row.visit]

    def _rows_about(self, scan: Scan, target: Target, scope: str | None) -> list[Row]:
        """Select those of a target's rows that hold for the scan's eye and visit.

        A row for one eye does not hold for a scan of unknown eye if others in the folder have theirs. A file of one
        visit needs no date to find it.
        """
        rows = self._by_target[target]
        is_folder = scope == "folder"
        if scan.eye or (is_folder and target[0] in self._folders_with_known_eyes):
            rows = [row for row in rows if row.eye in (None, scan.eye)]
        if self._has_dates and scan.visit:
            visit_count = len(self._visits_by_target[target])
            if is_folder or visit_count > 1:
                rows = self._at_visit(rows, scan.visit, visit_count)
        return rows

    def by_path(self, scan: Scan) -> list[RowGroup]:
        """Find the rows that name the scan, its volume or a folder above it, narrowest first."""
        found = []
        for target, scope in self._targets(scan):
            if target in self._by_target:
                key = target, scope, scan.eye, scan.visit
                if key not in self.groups:
                    self.groups[key] = RowGroup(self._rows_about(scan, target, scope), scope)
                found.append(self.groups[key])
        return [group for group in found if group.rows]

    def patient_of_path(self, scan: Scan) -> str | None:
        """Find the one patient of the rows that name the scan's file or a folder above it, for any eye or visit."""
        return first(self._patient_by_target.get(target) for target, _ in self._targets(scan))

    def by_patient(self, scan: Scan) -> list[RowGroup]:
        """Find the rows for the scan's eye at its visit, then those for both eyes. All patients must be known."""
        if not scan.patient or not self.has_patient(scan.patient):
            return []
        found = []
        for eye in distinct([scan.eye, None]):
            scope = "eye" if eye else "patient"
            key = scan.patient, scope, eye, scan.visit
            if key not in self.groups:
                rows = [row for row in self._by_patient[scan.patient] if row.eye == eye]
                if self._has_dates:
                    rows = self._at_visit(rows, scan.visit, len(self._visits_by_patient[scan.patient]))
                self.groups[key] = RowGroup(rows, scope)
            found.append(self.groups[key])
        return [group for group in found if group.rows]
