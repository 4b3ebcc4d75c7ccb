"""Finding the scans that each row of a label table is about."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from octfl.data.labels.table import Row
from octfl.data.records import Inventory, Scan
from octfl.errors import InputError
from octfl.text import some


def _tails(path: str) -> list[str]:
    """List a path's suffixes, such as `a/b/c`, `b/c` and `c`, in one letter case."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").casefold().split("/")
    parts = [part for part in parts if part not in ("", ".")]
    return ["/".join(parts[i:]) for i in range(len(parts))] or [""]


def _folders(file: str) -> Iterator[str]:
    """Yield the folders that hold a file, innermost first."""
    while file := file.rpartition("/")[0]:
        yield file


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


class RowIndex:
    """A table's rows, by the file, folder or patient that each names."""

    def __init__(self, rows: list[Row], inventory: Inventory) -> None:
        self._table, self._scans = inventory.table, inventory.scans
        refused = {item.file for item in inventory.left_out if item.refused}
        self._files = {*inventory.frames, *inventory.described_by, *refused}
        self._uids = {scan.uid: scan.file for scan in inventory.scans if scan.uid}
        self._by_path: dict[tuple[str, int | None], list[Row]] = defaultdict(list)
        self._by_patient: dict[str, list[Row]] = defaultdict(list)
        self.of_refused_files: set[int] = set()
        self._names_folders = False
        for row in rows:
            if not row.file:
                self._by_patient[row.patient or ""].append(row)
            elif path := self._path(row):
                self._by_path[path, row.frame].append(row)
                self._names_folders |= path not in self._files
                if path in refused:
                    self.of_refused_files.add(row.number)

    @cached_property
    def _groups(self) -> set[str]:
        """The names of groups of scans: folders, and volumes that are no file."""
        volumes = {scan.volume for scan in self._scans if scan.volume}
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
        if len(found) > 1:
            raise InputError(
                f"{self._table}, row {row.number}: the name fits several files or folders ({some(found)}). "
                "Give the path from the data folder."
            )
        return found[0] if found else None

    def patients(self) -> set[str]:
        """Return the patients that have rows of their own."""
        return self._by_patient.keys() - {""}

    def _matching_paths(self, scan: Scan) -> Iterator[tuple[tuple[str, int | None], str | None]]:
        yield (scan.file, scan.frame), None
        if scan.volume and scan.volume.startswith(f"{scan.file}#"):
            yield (scan.volume, None), "volume"
        yield (scan.file, None), "volume" if scan.volume and scan.volume.startswith(scan.file) else None
        if scan.listed:
            yield scan.listed, None
        if scan.volume and scan.volume != scan.file:
            yield (scan.volume, None), "volume"
        if scan.listed:
            yield (scan.listed[0], None), "volume"
        if self._names_folders:
            yield from (((folder, None), "folder") for folder in _folders(scan.file))

    def by_path(self, scan: Scan) -> list[tuple[list[Row], str | None]]:
        """Find the rows that name the scan, its volume or a folder above it, narrowest first, and what each names.

        A row for the other eye is not about this scan.
        """
        found = []
        for place, kind in self._matching_paths(scan):
            if rows := [r for r in self._by_path.get(place, ()) if not (r.eye and scan.eye) or r.eye == scan.eye]:
                found.append((rows, kind))
        return found

    def by_patient(self, scan: Scan) -> list[tuple[list[Row], str | None]]:
        """Find the rows for the scan's eye, and those for both eyes of its patient."""
        rows = self._by_patient.get(scan.patient, []) if scan.patient else []
        levels = [
            ([r for r in rows if r.eye and r.eye == scan.eye], "eye"),
            ([r for r in rows if not r.eye], "patient"),
        ]
        return [(rows, kind) for rows, kind in levels if rows]
