"""Finding the scans that each row of a label table is about."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from octfl.common.errors import InputError
from octfl.common.text import some, whole
from octfl.data.labels.dates import days_between
from octfl.data.labels.table import Row
from octfl.data.labels.vocabulary import subset_of
from octfl.data.records import Inventory, Scan


def _tails(path: str) -> list[str]:
    """List a path's suffixes, such as `a/b/c`, `b/c` and `c`, in one letter case."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").casefold().split("/")
    parts = [part for part in parts if part not in ("", ".")]
    return ["/".join(parts[i:]) for i in range(len(parts))] or [""]


def _folders(file: str) -> Iterator[str]:
    """Yield the folders that hold a file, innermost first."""
    while file := file.rpartition("/")[0]:
        yield file


def _volumes(scan: Scan) -> list[str]:
    """List the names of a scan's volume: its own, and that of both eyes' if the two came as one."""
    return list(dict.fromkeys([scan.volume, scan.volume.removesuffix(f"#{scan.eye}")])) if scan.volume else []


class _Names:
    """An index that finds a path whatever its letter case, slashes and extension, and with more or fewer folders."""

    def __init__(self, paths: Iterable[str], *, extensions: bool) -> None:
        self._whole: dict[str, set[str]] = defaultdict(set)
        self._ending: dict[str, set[str]] = defaultdict(set)
        for path in paths:
            for name in {path, re.sub(r"\.[A-Za-z]\w*$", "", path) if extensions else path}:
                whole, *tails = _tails(name)
                self._whole[whole].add(path)
                for tail in tails:
                    self._ending[tail].add(path)

    def find(self, name: str) -> set[str]:
        tails = _tails(name)
        found = self._whole.get(tails[0]) or self._ending.get(tails[0])
        return found or next((self._whole[tail] for tail in tails if tail in self._whole), set())


Place = tuple[str, int | None]
"""A file, folder or volume, and a frame of it or None."""


@dataclass(eq=False)
class Claim:
    """The rows that name one place or patient and hold for one eye at one visit, summed up once for all its scans.

    Attributes:
        kind: What they name, as `Scan.inherited` has it.
        scans: The scans for which no narrower rows were found.
    """

    rows: list[Row]
    kind: str | None
    scans: list[Scan] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.patients = list(dict.fromkeys(row.patient for row in self.rows if row.patient))
        self.eyes = {row.eye for row in self.rows if row.eye}
        self.visits = {row.visit for row in self.rows if row.visit}
        self.subset = next(filter(None, (subset_of(row.split) for row in self.rows if row.split)), None)


class RowIndex:
    """A table's rows, by the file, folder or patient that each names.

    Attributes:
        claims: Every claim that a scan was found to have.
    """

    def __init__(self, rows: list[Row], inventory: Inventory, within_days: int) -> None:
        self._table, self._scans, self._within_days = inventory.table, inventory.scans, within_days
        refused = {item.file for item in inventory.left_out if item.refused}
        self._files = {*inventory.frames, *inventory.described_by, *refused}
        self._uids = {scan.uid: scan.file for scan in inventory.scans if scan.uid}
        self._by_path: dict[Place, list[Row]] = defaultdict(list)
        self._by_patient: dict[str, list[Row]] = defaultdict(list)
        self.of_refused_files: set[int] = set()
        self.claims: dict[tuple[object, ...], Claim] = {}
        self._names_folders, self._dated = False, any(row.visit for row in rows)
        paths: dict[str, str | None] = {}
        for row in rows:
            if not row.file:
                self._by_patient[row.patient or ""].append(row)
                continue
            if row.file not in paths:
                paths[row.file] = self._path(row)
            if path := paths[row.file]:
                self._by_path[path, row.frame].append(row)
                self._names_folders |= path not in self._files
                if path in refused:
                    self.of_refused_files.add(row.number)

    @cached_property
    def _groups(self) -> set[str]:
        """The names of groups of scans: folders, and volumes that are no file."""
        volumes = {name for scan in self._scans for name in _volumes(scan)}
        return ({folder for file in self._files for folder in _folders(file)} | volumes) - self._files

    @cached_property
    def _loose_files(self) -> _Names:
        return _Names(self._files, extensions=True)

    @cached_property
    def _loose_groups(self) -> _Names:
        return _Names(self._groups, extensions=False)

    def _path(self, row: Row) -> str | None:
        name = row.file.replace("\\", "/")
        for exact in (row.file, name, self._uids.get(name)):
            if exact in self._files:
                return exact
        if name.rstrip("/") in self._groups:
            return name.rstrip("/")
        found = sorted(self._loose_files.find(name) or self._loose_groups.find(name))
        found = found or sorted(self._loose_files.find(whole(name)) or self._loose_groups.find(whole(name)))
        if len(found) > 1:
            raise InputError(
                f"{self._table}, row {row.number}: the name fits several files or folders ({some(found)}). "
                "Give the path from the data folder."
            )
        return found[0] if found else None

    def patients(self) -> set[str]:
        """Return the patients that have rows of their own."""
        return self._by_patient.keys() - {""}

    def _matching_paths(self, scan: Scan) -> Iterator[tuple[Place, str | None]]:
        yield (scan.file, scan.frame), None
        volumes = [name for name in _volumes(scan) if name != scan.file]
        yield from (((name, None), "volume") for name in volumes if name.startswith(f"{scan.file}#"))
        yield (scan.file, None), "volume" if scan.volume and scan.volume.startswith(scan.file) else None
        if scan.listed:
            yield scan.listed, None
        yield from (((name, None), "volume") for name in volumes)
        if scan.listed:
            yield (scan.listed[0], None), "volume"
        if self._names_folders:
            yield from (((folder, None), "folder") for folder in _folders(scan.file))

    @cached_property
    def _visits_of_places(self) -> dict[Place, set[str]]:
        visits = defaultdict(set)
        for scan in self._scans:
            for place, _ in self._matching_paths(scan):
                if scan.visit and place in self._by_path:
                    visits[place].add(scan.visit)
        return visits

    @cached_property
    def _places_with_eyes(self) -> set[Place]:
        """The folders in which some scan's eye is known. `by_path` asks before the table adds any."""
        return {(folder, None) for file in {scan.file for scan in self._scans if scan.eye} for folder in _folders(file)}

    @cached_property
    def _visits_of_patients(self) -> dict[str | None, set[str]]:
        visits = defaultdict(set)
        for scan in self._scans:
            if scan.visit:
                visits[scan.patient].add(scan.visit)
        return visits

    def _at_visit(self, rows: list[Row], visit: str | None, visits: int) -> list[Row]:
        """Select the rows of the nearest date. A row without one holds only where there is but one visit."""
        apart = {day: days_between(day, visit) for day in {row.visit for row in rows} if day and visit}
        nearest = min([self._within_days, *apart.values()])
        dated = [row for row in rows if apart.get(row.visit or "") == nearest]
        return dated or [row for row in rows if not row.visit and visits < 2]

    def by_path(self, scan: Scan) -> list[Claim]:
        """Find the rows that name the scan, its volume or a folder above it, narrowest first.

        A row for the other eye or another visit is not about this scan. Nor is one for an eye, if this scan's is
        unknown while others in the folder have theirs. A file of one visit needs no date to find it.
        """
        found = []
        for place, kind in self._matching_paths(scan):
            if place in self._by_path:
                if (key := (place, kind, scan.eye, scan.visit)) not in self.claims:
                    any_eye = not scan.eye and not (kind == "folder" and place in self._places_with_eyes)
                    rows = [r for r in self._by_path[place] if any_eye or r.eye in (None, scan.eye)]
                    visits = len(self._visits_of_places[place]) if self._dated and scan.visit else 0
                    if visits > (0 if kind == "folder" else 1):
                        rows = self._at_visit(rows, scan.visit, visits)
                    self.claims[key] = Claim(rows, kind)
                found.append(self.claims[key])
        return [claim for claim in found if claim.rows]

    @cached_property
    def _patients_of_places(self) -> dict[Place, set[str]]:
        return {place: {row.patient for row in rows if row.patient} for place, rows in self._by_path.items()}

    def owner(self, scan: Scan) -> str | None:
        """Find the one patient of the rows that name a folder or file with the scan, for whichever eye or visit."""
        named = (self._patients_of_places.get(place, ()) for place, _ in self._matching_paths(scan))
        return next((min(patients) for patients in named if len(patients) == 1), None)

    def by_patient(self, scan: Scan) -> list[Claim]:
        """Find the rows for the scan's eye at its visit, and those for both eyes. All patients must be known."""
        found = []
        if scan.patient and scan.patient in self._by_patient:
            for eye, kind in [(scan.eye, "eye")] * bool(scan.eye) + [(None, "patient")]:
                if (key := (scan.patient, kind, eye, scan.visit)) not in self.claims:
                    rows = [row for row in self._by_patient[scan.patient] if row.eye == eye]
                    if self._dated:
                        rows = self._at_visit(rows, scan.visit, len(self._visits_of_patients[scan.patient]))
                    self.claims[key] = Claim(rows, kind)
                found.append(self.claims[key])
        return [claim for claim in found if claim.rows]
