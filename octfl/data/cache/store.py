"""The cache of decoded files and of per-scan arrays. Deleting it costs only time."""

import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from octfl.errors import RunError

_LAYOUT = "v1"  # change it whenever decoding, preparation or embedding gives other values


class CacheError(RunError):
    """The cache cannot be written or read."""


def user_cache() -> Path:
    """Return the folder of the cache that simulations share: `OCTFL_CACHE`, or else `~/.cache/octfl`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octfl"
    return Path(os.environ.get("OCTFL_CACHE") or default).absolute()


class Cache:
    """A store of text by key, in named sections. Threads and processes may share one folder."""

    def __init__(self, folder: Path) -> None:
        self.root, self.folder = folder, folder / _LAYOUT
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._database() as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS items (section, key, value, PRIMARY KEY (section, key)) WITHOUT ROWID"
            )

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.folder / "index.sqlite", timeout=600)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise CacheError(
                f"The cache in {self.folder} cannot be used: {error}. Free some disk space, or delete "
                "that folder; it is rebuilt from the scans."
            ) from error

    def get(self, section: str, keys: Iterable[str]) -> dict[str, str]:
        """Return the values of the keys that are present."""
        wanted = sorted(keys)  # neighbours share a page of the index
        found: dict[str, str] = {}
        with self._database() as database:
            for start in range(0, len(wanted), 500):
                some = wanted[start : start + 500]
                query = f"SELECT key, value FROM items WHERE section = ? AND key IN ({','.join('?' * len(some))})"
                found.update(database.execute(query, [section, *some]))
        return found

    def put(self, section: str, items: Mapping[str, str]) -> None:
        """Store values, replacing any under the same keys."""
        if not items:
            return
        with self._database() as database:
            database.executemany("REPLACE INTO items VALUES (?, ?, ?)", ((section, *i) for i in items.items()))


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
    """A store of arrays of one shape and type, by key, in a file that only grows."""

    def __init__(self, cache: Cache, name: str, shape: tuple[int, ...], dtype: type) -> None:
        self._cache, self._shape, self._dtype = cache, shape, np.dtype(dtype)
        self._name = f"{name}-{'x'.join(map(str, shape))}"
        self._path = cache.folder / f"{self._name}.bin"
        self._row_bytes = math.prod(shape) * self._dtype.itemsize

    def missing(self, keys: Iterable[str]) -> set[str]:
        """Return the keys that have no array yet."""
        wanted = set(keys)
        return wanted - self._cache.get(self._name, wanted).keys()

    def add(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Store arrays. They are on disk before the index names them, so a crash leaves no wrong row."""
        if not arrays:
            return
        with FileLock(self._path.with_suffix(".lock")), self._path.open("ab") as file:
            first = file.tell() // self._row_bytes
            file.truncate(first * self._row_bytes)
            for array in arrays.values():
                file.write(np.ascontiguousarray(array, dtype=self._dtype).reshape(self._shape).data)
            file.flush()
            os.fsync(file.fileno())
            self._cache.put(self._name, {key: str(first + i) for i, key in enumerate(arrays)})

    def rows(self, keys: Sequence[str]) -> Rows:
        """Return the arrays of `keys`, which must all be stored, in that order."""
        index = self._cache.get(self._name, keys)
        numbers = np.array([int(index[key]) for key in keys], dtype=np.int64)
        try:
            return Rows(np.memmap(self._path, self._dtype, "r", shape=(numbers.max() + 1, *self._shape)), numbers)
        except (FileNotFoundError, ValueError):
            raise CacheError(
                f"The cache file {self._path} is missing or cut short. Delete {self._cache.folder}; "
                "it is rebuilt from the scans."
            ) from None
