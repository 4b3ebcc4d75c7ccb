"""The cache's SQLite index: where each array lies, and what each file was found to hold."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from octfl.common.errors import RunError
from octfl.data.records import ImageKey

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS arrays (
    store, pixel_hash, image_rows, start, size, checksum, used, PRIMARY KEY (store, pixel_hash, image_rows)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, path, stamp, options, digest, pixel_hashes, patients, content, used,
    UNIQUE (path, stamp, options)
);
CREATE INDEX IF NOT EXISTS files_by_digest ON files (digest);
"""
_ONE_ARRAY = "store = ? AND pixel_hash = ? AND image_rows = ?"
_VALUES_PER_QUERY = 500
_CLOCK_STEP = 60  # seconds; a more recent time of last use is not worth a write


class CacheError(RunError):
    """The cache cannot be written or read."""


class Extent(NamedTuple):
    """Where an array's bytes lie in its store's file, and their CRC-32."""

    start: int
    size: int
    checksum: int


class FileKey(NamedTuple):
    """One version of a file, read in one way.

    Attributes:
        path: Its absolute path.
        stamp: Its size, times and inode.
        options: The options with which it was decoded.
    """

    path: str
    stamp: str
    options: str


class FileRecord(NamedTuple):
    """What a file was found to hold.

    Attributes:
        digest: The SHA-256 of its bytes, if it is in a format that octfl reads.
        pixel_hashes: Those of its frames.
        patients: The patient ids that it names.
        content: Its `Content`, as JSON.
    """

    digest: str | None
    pixel_hashes: list[str]
    patients: list[str]
    content: str


class FileTrace(NamedTuple):
    """The columns by which an erasure finds a file's record."""

    id: int
    path: str
    digest: str | None
    pixel_hashes: list[str]
    patients: list[str]


def _select_among(database: sqlite3.Connection, query: str, values: Iterable[Any], *leading: Any) -> list[Any]:
    """Run a query that ends in `IN` for any number of values. `leading` are its earlier parameters."""
    ordered = sorted(set(values))  # neighbours share a page of the index
    rows = []
    for start in range(0, len(ordered), _VALUES_PER_QUERY):
        chunk = ordered[start : start + _VALUES_PER_QUERY]
        placeholders = ",".join("?" * len(chunk))
        rows += database.execute(f"{query} ({placeholders})", [*leading, *chunk]).fetchall()
    return rows


class Index:
    """The index of the cache in `folder`. Looking something up marks it as used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self.connect() as database:
            database.executescript(_SCHEMA)

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Open a connection that commits at the end of the block, and overwrites what it deletes."""
        try:
            with closing(sqlite3.connect(self._folder / "index.sqlite", timeout=600)) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                yield database
        except sqlite3.Error as error:
            raise CacheError(
                f"The cache in {self._folder} cannot be used: {error}. Free some disk space, or delete "
                "that folder; it is rebuilt from the scans."
            ) from error

    def extents(self, store: str, keys: Iterable[ImageKey]) -> dict[ImageKey, Extent]:
        """Look up the arrays that a store has under these keys."""
        wanted = set(keys)
        now = int(time.time())
        query = (
            "SELECT pixel_hash, image_rows, used, start, size, checksum FROM arrays WHERE store = ? AND pixel_hash IN"
        )
        found = {}
        stale = []
        with self.connect() as database:
            rows = _select_among(database, query, (key.pixel_hash for key in wanted), store)
            for pixel_hash, image_rows, used, *extent in rows:
                key = ImageKey(pixel_hash, image_rows)
                if key in wanted:
                    found[key] = Extent(*extent)
                    if used < now - _CLOCK_STEP:
                        stale.append((now, store, *key))
            database.executemany(f"UPDATE arrays SET used = ? WHERE {_ONE_ARRAY}", stale)
        return found

    def all_extents(self, store: str) -> list[tuple[ImageKey, Extent]]:
        """List a store's arrays in the order of its file, without marking them as used."""
        query = "SELECT pixel_hash, image_rows, start, size, checksum FROM arrays WHERE store = ? ORDER BY start"
        with self.connect() as database:
            return [(ImageKey(*row[:2]), Extent(*row[2:])) for row in database.execute(query, [store])]

    def add_extents(self, store: str, extents: Mapping[ImageKey, Extent]) -> None:
        """Record arrays, replacing any under the same keys."""
        now = int(time.time())
        rows = [(store, *key, *extent, now) for key, extent in extents.items()]
        with self.connect() as database:
            database.executemany("REPLACE INTO arrays VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def move_extents(self, store: str, starts: Mapping[ImageKey, int]) -> None:
        """Record where arrays start after their file was rewritten."""
        rows = [(start, store, *key) for key, start in starts.items()]
        with self.connect() as database:
            database.executemany(f"UPDATE arrays SET start = ? WHERE {_ONE_ARRAY}", rows)

    def contents_by_key(self, keys: Iterable[FileKey]) -> dict[FileKey, str]:
        """Look up the contents of files that are unchanged since they were read."""
        wanted = set(keys)
        now = int(time.time())
        query = "SELECT id, path, stamp, options, content, used FROM files WHERE path IN"
        found = {}
        stale = []
        with self.connect() as database:
            rows = _select_among(database, query, (os.fsencode(key.path) for key in wanted))
            for row_id, path, stamp, options, content, used in rows:
                key = FileKey(os.fsdecode(path), stamp, options)
                if key in wanted:
                    found[key] = content
                    if used < now - _CLOCK_STEP:
                        stale.append((now, row_id))
            database.executemany("UPDATE files SET used = ? WHERE id = ?", stale)
        return found

    def contents_by_digest(self, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
        """Look up the contents of files by their digests and options, wherever they lay when they were read."""
        wanted = set(keys)
        query = "SELECT digest, options, content FROM files WHERE digest IN"
        with self.connect() as database:
            rows = _select_among(database, query, (digest for digest, _ in wanted))
        return {(digest, options): content for digest, options, content in rows if (digest, options) in wanted}

    def add_files(self, records: Mapping[FileKey, FileRecord]) -> None:
        """Record what files hold. The records of their earlier versions stay, so that an erasure finds those too."""
        now = int(time.time())
        rows = [
            (os.fsencode(path), stamp, options, digest, json.dumps(pixel_hashes), json.dumps(patients), content, now)
            for (path, stamp, options), (digest, pixel_hashes, patients, content) in records.items()
        ]
        with self.connect() as database:
            database.executemany("REPLACE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def file_traces(self) -> list[FileTrace]:
        """List every file's record, without its content."""
        with self.connect() as database:
            rows = database.execute("SELECT id, path, digest, pixel_hashes, patients FROM files").fetchall()
        return [
            FileTrace(row_id, os.fsdecode(path), digest, json.loads(pixel_hashes), json.loads(patients))
            for row_id, path, digest, pixel_hashes, patients in rows
        ]

    def erase(self, pixel_hashes: Iterable[str], file_ids: Sequence[int]) -> None:
        """Delete the arrays of these pixels and the records of these files, and leave no copy in the database."""
        with self.connect() as database:
            stores = [store for (store,) in database.execute("SELECT DISTINCT store FROM arrays")]
            arrays = [(store, pixel_hash) for pixel_hash in pixel_hashes for store in stores]
            database.executemany("DELETE FROM arrays WHERE store = ? AND pixel_hash = ?", arrays)
            database.executemany("DELETE FROM files WHERE id = ?", [(row_id,) for row_id in file_ids])
        with self.connect() as database:
            database.execute("VACUUM")  # a row that once moved between pages can leave a copy in their free space

    def evict(self, size: float, used_before: float) -> int:
        """Delete the least recently used rows, until they add up to `size` bytes. Return how many were deleted.

        A file's record stays as long as any array of its frames does, since an erasure finds the arrays by it.
        """
        query = """
            SELECT used, size + length(pixel_hash), NULL, store, pixel_hash, image_rows FROM arrays WHERE used < :time
            UNION ALL
            SELECT used, 2 * length(path) + length(pixel_hashes) + length(content), id, NULL, pixel_hashes, NULL
            FROM files WHERE used < :time
            ORDER BY used
        """
        arrays = []
        frames_by_file = {}
        with self.connect() as database:
            for _, row_size, file_id, store, hashes, image_rows in database.execute(
                query, {"time": used_before}
            ).fetchall():
                if size <= 0:
                    break
                size -= row_size
                if file_id is None:
                    arrays.append((store, hashes, image_rows))
                else:
                    frames_by_file[file_id] = json.loads(hashes)
            database.executemany(f"DELETE FROM arrays WHERE {_ONE_ARRAY}", arrays)
            with_arrays = {pixel_hash for (pixel_hash,) in database.execute("SELECT pixel_hash FROM arrays")}
            files = [[file_id] for file_id, frames in frames_by_file.items() if with_arrays.isdisjoint(frames)]
            database.executemany("DELETE FROM files WHERE id = ?", files)
        return len(arrays) + len(files)
