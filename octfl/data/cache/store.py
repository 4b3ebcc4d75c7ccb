"""The cache of decoded files and of per-scan arrays. Deleting or damaging it costs only time."""

import math
import os
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from octfl.common.errors import InputError
from octfl.data.cache.index import CacheError, Extent, Index
from octfl.data.records import ImageKey
from octfl.storage.migrations.cache import upgrade_cache

_LAYOUT = "v3"  # it changes with the index's tables, and whenever preparation or embedding gives other values
_DEFAULT_GIB = 20.0
_IN_USE_SECONDS = 3600  # what was used this shortly before a cache was opened, or since, stays whatever the limit
_TRIMMED_SHARE = 0.9  # of the limit, since each trim copies the rows that stay


def user_cache() -> Path:
    """Return the folder of the cache that simulations share: `OCTFL_CACHE`, or else the platform's cache folder."""
    return Path(os.environ.get("OCTFL_CACHE") or user_cache_path("octfl")).absolute()


def _default_gib() -> float:
    given = os.environ.get("OCTFL_CACHE_GIB") or _DEFAULT_GIB
    try:
        return float(given)
    except ValueError:
        raise InputError(f"OCTFL_CACHE_GIB is '{given}'. Give a number of GiB, such as 20.") from None


def _store_lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))


class Cache:
    """A folder of at most `gib` GiB, with an index and one file for each `ArrayStore`. Processes may share it."""

    def __init__(self, folder: Path, gib: float | None = None) -> None:
        self.root = folder
        self.folder = folder / _LAYOUT
        self._in_use_since = time.time() - _IN_USE_SECONDS
        self._limit = (_default_gib() if gib is None else gib) * 2**30
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.index = Index(self.folder)
        with self.index.connect() as database:
            upgrade_cache(self.root, self.folder, database)

    def _size(self) -> int:
        return sum(path.stat().st_size for pattern in ("*.bin", "*.sqlite") for path in self.folder.glob(pattern))

    def _deletion_lock(self) -> FileLock:
        return FileLock(self.folder / "drop.lock")

    def _compact(self, path: Path) -> None:
        """Rewrite a store's file with only the arrays that the index names. Existing memory maps keep the old file."""
        partial = path.with_suffix(".partial")
        with _store_lock(path):
            partial.unlink(missing_ok=True)
            extents = self.index.all_extents(path.stem)
            if sum(extent.size for _, extent in extents) == path.stat().st_size:
                return
            starts = {}
            with path.open("rb") as old, partial.open("wb") as new:
                for key, extent in extents:
                    starts[key] = new.tell()
                    new.write(os.pread(old.fileno(), extent.size, extent.start).ljust(extent.size, b"\0"))
            partial.replace(path)  # after a crash here, the moved arrays fail their checksums and are made again
            self.index.move_extents(path.stem, starts)

    def _compact_all(self) -> None:
        for path in self.folder.glob("*.bin"):
            self._compact(path)

    def trim(self) -> None:
        """If the cache is over its limit, drop what was used least recently."""
        if self._size() <= self._limit:
            return
        with self._deletion_lock():
            excess = self._size() - _TRIMMED_SHARE * self._limit
            if self.index.evict(excess, used_before=self._in_use_since):
                self._compact_all()

    def files_naming(self, patients: Iterable[str], folder: Path) -> set[Path]:
        """Find the files in `folder` that were found to hold one of these patient ids."""
        wanted = set(patients)
        paths = {Path(file.path) for file in self.index.file_traces() if wanted.intersection(file.patients)}
        return {path for path in paths if path.is_relative_to(folder)}

    def erase(self, pixel_hashes: Iterable[str], files: Iterable[Path] = (), spared: Iterable[str] = ()) -> None:
        """Erase some scans' pixels and features, and the record of every file that holds one of them.

        Args:
            pixel_hashes: Those of the scans.
            files: Further files to forget, with their copies and all their frames.
            spared: Pixel hashes whose arrays stay even if `files` hold them.
        """
        paths = set(map(str, files))
        with self._deletion_lock():
            traces = self.index.file_traces()
            named = [file for file in traces if file.path in paths]
            their_frames = {pixel_hash for file in named for pixel_hash in file.pixel_hashes}
            hashes = set(pixel_hashes) | (their_frames - set(spared))
            digests = {file.digest for file in named if file.digest}
            erased = [
                file.id
                for file in traces
                if file.path in paths or file.digest in digests or hashes.intersection(file.pixel_hashes)
            ]
            self.index.erase(hashes, erased)
            self._compact_all()


@dataclass(frozen=True)
class Rows:
    """Some rows of a memory-mapped array, which are read only when indexed."""

    array: np.ndarray
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return np.asarray(self.array[self.numbers[index]])

    def select(self, index: np.ndarray) -> "Rows":
        """Return a subset of the rows, without reading them."""
        return Rows(self.array, self.numbers[index])


class ArrayStore:
    """A store of one array for each scan, all of one shape and type, as the rows of one file."""

    def __init__(self, cache: Cache, name: str, shape: tuple[int, ...], dtype: type) -> None:
        self._index = cache.index
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._name = f"{name}-{'x'.join(map(str, shape))}"
        self._path = cache.folder / f"{self._name}.bin"
        self._row_bytes = math.prod(shape) * self._dtype.itemsize

    def missing(self, keys: Iterable[ImageKey]) -> set[ImageKey]:
        """Return the keys that have no array yet, or one that fails its checksum."""
        missing = set(keys)
        if not missing:
            return missing
        with _store_lock(self._path):
            extents = self._index.extents(self._name, missing)
            file = self._path.open("a+b")
        with file:
            for key, extent in sorted(extents.items(), key=lambda item: item[1].start):
                if zlib.crc32(os.pread(file.fileno(), extent.size, extent.start)) == extent.checksum:
                    missing.remove(key)
        return missing

    def add(self, arrays: Mapping[ImageKey, np.ndarray]) -> None:
        """Append arrays, replacing any under the same keys."""
        if not arrays:
            return
        with _store_lock(self._path), self._path.open("ab") as file:
            whole_rows = file.tell() // self._row_bytes  # a crash can leave part of one
            start = file.truncate(whole_rows * self._row_bytes)
            extents = {}
            for key, array in arrays.items():
                row = np.asarray(array, dtype=self._dtype).reshape(self._shape).tobytes()
                extents[key] = Extent(start, len(row), zlib.crc32(row))
                start += file.write(row)
            file.flush()
            self._index.add_extents(self._name, extents)

    def rows(self, keys: Sequence[ImageKey]) -> Rows:
        """Return the arrays of `keys` in that order. None of them may be `missing`."""
        with _store_lock(self._path):
            extents = self._index.extents(self._name, keys)
            try:
                numbers = np.array([extents[key].start // self._row_bytes for key in keys], dtype=np.int64)
                array = np.memmap(self._path, self._dtype, "r", shape=(numbers.max() + 1, *self._shape))
            except (KeyError, FileNotFoundError, ValueError):
                raise CacheError(
                    f"Rows of {self._path} were removed while in use. Resume the run, which makes them again."
                ) from None
        return Rows(array, numbers)
