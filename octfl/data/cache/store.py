"""The cache of decoded files and of per-scan arrays. Deleting or damaging it costs only time."""

import json
import math
import os
import re
import shutil
import sqlite3
import time
import zlib
from ast import literal_eval
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from octfl.common.errors import InputError, RunError

_LAYOUT = 2  # raise it whenever decoding, preparation or embedding gives other values
_DEFAULT_GIB = 20.0
_IN_USE_SECONDS = 3600  # what was used this shortly before a cache was opened, or since, stays whatever the limit
_TRIMMED_SHARE = 0.9  # of the limit, since each trim copies the rows that stay
_CLOCK_STEP = 60
_STAMPED_PATH = re.compile(r"""(['"])(\\.|[^\\])*?\1""")


class CacheError(RunError):
    """The cache cannot be written or read."""


def user_cache() -> Path:
    """Return the folder of the cache that simulations share: `OCTFL_CACHE`, or else `~/.cache/octfl`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octfl"
    return Path(os.environ.get("OCTFL_CACHE") or default).absolute()


def _default_limit() -> float:
    given = os.environ.get("OCTFL_CACHE_GIB") or _DEFAULT_GIB
    try:
        return float(given)
    except ValueError:
        raise InputError(f"OCTFL_CACHE_GIB is '{given}'. Give a number of GiB, such as 20.") from None


class _Place(NamedTuple):
    """Where an array's bytes lie in its store's file, and their CRC-32."""

    offset: int
    size: int
    checksum: int

    def dumps(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def loads(cls, text: str) -> "_Place":
        return cls(*map(int, text.split()))


class Cache:
    """A store of text by key, in named sections, of at most `gib` GiB. Threads and processes may share one folder.

    A section with a file `SECTION.bin` is the index of an `ArrayStore`.
    """

    def __init__(self, folder: Path, gib: float | None = None) -> None:
        self.root, self.folder = folder, folder / f"v{_LAYOUT}"
        self._in_use_since = time.time() - _IN_USE_SECONDS
        self._limit = (_default_limit() if gib is None else gib) * 2**30
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._database() as database:
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute(
                "CREATE TABLE IF NOT EXISTS items (section, key, value, used, PRIMARY KEY (section, key)) WITHOUT ROWID"
            )

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.folder / "index.sqlite", timeout=600)) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                yield database
        except sqlite3.Error as error:
            raise CacheError(
                f"The cache in {self.folder} cannot be used: {error}. Free some disk space, or delete "
                "that folder; it is rebuilt from the scans."
            ) from error

    def get(self, section: str, keys: Iterable[str]) -> dict[str, str]:
        """Return the values of the keys that are present, and note that they were used."""
        wanted, now = sorted(keys), int(time.time())  # neighbours share a page of the index
        found: list[tuple[str, str, int]] = []
        with self._database() as database:
            for start in range(0, len(wanted), 500):
                some = wanted[start : start + 500]
                query = f"SELECT key, value, used FROM items WHERE section = ? AND key IN ({','.join('?' * len(some))})"
                found += database.execute(query, [section, *some])
            if stale := [(now, section, key) for key, _, used in found if used < now - _CLOCK_STEP]:
                database.executemany("UPDATE items SET used = ? WHERE section = ? AND key = ?", stale)
        return {key: value for key, value, _ in found}

    def put(self, section: str, items: Mapping[str, str]) -> None:
        """Store values, replacing any under the same keys."""
        if not items:
            return
        now = int(time.time())
        with self._database() as database:
            database.executemany("REPLACE INTO items VALUES (?, ?, ?, ?)", ((section, *i, now) for i in items.items()))

    def _older_layouts(self) -> list[Path]:
        return [folder for number in range(1, _LAYOUT) if (folder := self.root / f"v{number}").is_dir()]

    def _size(self) -> int:
        folders = [self.folder, *self._older_layouts()]
        return sum(path.stat().st_size for f in folders for kind in ("*.bin", "*.sqlite") for path in f.glob(kind))

    def _compact(self, path: Path) -> None:
        """Rewrite a store's file with only the rows that the index names. Existing maps keep the old file."""
        with FileLock(path.with_suffix(".lock")):
            with self._database() as database:
                index = database.execute("SELECT value, key FROM items WHERE section = ?", [path.stem]).fetchall()
            places = sorted((_Place.loads(value), key) for value, key in index)
            (partial := path.with_suffix(".partial")).unlink(missing_ok=True)
            if sum(place.size for place, _ in places) == path.stat().st_size:
                return
            moved = []
            with path.open("rb") as old, partial.open("wb") as new:
                for place, key in places:
                    moved.append((place._replace(offset=new.tell()).dumps(), path.stem, key))
                    new.write(os.pread(old.fileno(), place.size, place.offset).ljust(place.size, b"\0"))
            partial.replace(path)  # after a crash here, the moved rows fail their checksums and are made again
            with self._database() as database:
                database.executemany("UPDATE items SET value = ? WHERE section = ? AND key = ?", moved)

    def _drop(self, items: Iterable[tuple[str, str]]) -> None:
        """Remove items, by section and key, and the bytes of every array that the index then no longer names."""
        with self._database() as database:
            database.executemany("DELETE FROM items WHERE section = ? AND key = ?", items)
        for path in self.folder.glob("*.bin"):
            self._compact(path)

    def _drop_older_layouts(self) -> None:
        for folder in self._older_layouts():
            shutil.rmtree(folder)

    def trim(self) -> None:
        """If the cache is over its limit, drop what was used least recently."""
        if self._size() <= self._limit:
            return
        with FileLock(self.folder / "drop.lock"):
            self._drop_older_layouts()
            excess, stores = self._size() - _TRIMMED_SHARE * self._limit, {p.stem for p in self.folder.glob("*.bin")}
            with self._database() as database:
                query = "SELECT section, key, value FROM items WHERE used < ? ORDER BY used"
                unused = database.execute(query, [self._in_use_since]).fetchall()
            dropped = []
            for section, key, value in unused:
                if excess <= 0:
                    break
                excess -= len(key) + (_Place.loads(value).size if section in stores else len(value))
                dropped.append((section, key))
            if dropped:
                self._drop(dropped)

    def files_naming(self, patients: Iterable[str], folder: Path) -> set[Path]:
        """Find the files in `folder` whose remembered contents have one of these ids."""
        words = [json.dumps(patient) for patient in patients]
        with self._database() as database:
            items = database.execute("SELECT key, value FROM items").fetchall()
        stamps = (_STAMPED_PATH.match(key) for key, value in items if any(word in value for word in words))
        return {path for stamp in stamps if stamp and (path := Path(literal_eval(stamp[0]))).is_relative_to(folder)}

    def erase(self, pixel_hashes: Collection[str], files: Iterable[Path] = (), spared: Iterable[str] = ()) -> None:
        """Remove some scans' pixels and features, and all that is known of the files that hold them or of `files`.

        The arrays of the `spared` pixel hashes stay, even if they are in those files.
        """
        hashes, stamps = set(pixel_hashes), tuple(f"{str(file)!a} " for file in files)
        with FileLock(self.folder / "drop.lock"):
            self._drop_older_layouts()
            with self._database() as database:
                items = database.execute("SELECT section, key, value FROM items").fetchall()
            contents = {value for _, key, value in items if key.startswith(stamps)}  # they may be of other pixels too
            hashes |= {word for value in contents for word in value.split('"') if len(word) == 64} - set(spared)
            self._drop(
                (section, key)
                for section, key, value in items
                if key.partition("-")[0] in hashes or value in contents or not hashes.isdisjoint(value.split('"'))
            )
            with self._database() as database:
                database.execute("VACUUM")  # a row that once moved between pages can leave a copy in their free space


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
    """A store of arrays of one shape and type, by key, as the rows of one file."""

    def __init__(self, cache: Cache, name: str, shape: tuple[int, ...], dtype: type) -> None:
        self._cache, self._shape, self._dtype = cache, shape, np.dtype(dtype)
        self._name = f"{name}-{'x'.join(map(str, shape))}"
        self._path = cache.folder / f"{self._name}.bin"
        self._row_bytes = math.prod(shape) * self._dtype.itemsize

    def _lock(self) -> FileLock:
        return FileLock(self._path.with_suffix(".lock"))

    def _places(self, keys: Iterable[str]) -> dict[str, _Place]:
        return {key: _Place.loads(value) for key, value in self._cache.get(self._name, keys).items()}

    def missing(self, keys: Iterable[str]) -> set[str]:
        """Return the keys that have no array yet, or one that is no longer as it was stored."""
        wanted = set(keys)
        if not wanted:
            return wanted
        with self._lock():
            places, file = self._places(wanted), self._path.open("a+b")
        with file:
            for key, place in sorted(places.items(), key=lambda item: item[1]):
                if zlib.crc32(os.pread(file.fileno(), place.size, place.offset)) == place.checksum:
                    wanted.remove(key)
        return wanted

    def add(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Store arrays."""
        if not arrays:
            return
        with self._lock(), self._path.open("ab") as file:
            offset, places = file.truncate(file.tell() // self._row_bytes * self._row_bytes), {}
            for key, array in arrays.items():
                row = np.asarray(array, dtype=self._dtype).reshape(self._shape).tobytes()
                places[key] = _Place(offset, len(row), zlib.crc32(row)).dumps()
                offset += file.write(row)
            file.flush()
            self._cache.put(self._name, places)

    def rows(self, keys: Sequence[str]) -> Rows:
        """Return the arrays of `keys` in that order. None of them may be `missing`."""
        with self._lock():
            places = self._places(keys)
            try:
                numbers = np.array([places[key].offset // self._row_bytes for key in keys], dtype=np.int64)
                return Rows(np.memmap(self._path, self._dtype, "r", shape=(numbers.max() + 1, *self._shape)), numbers)
            except (KeyError, FileNotFoundError, ValueError):
                raise CacheError(
                    f"Rows of {self._path} were removed while in use. Resume the run, which makes them again."
                ) from None
