"""The page's SQLite file. All that it holds is derived from the state folder, so it can be deleted at any time."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

_VERSION = 3
"""The version of the tables and of the rules that fill them. A file of another version is started afresh."""
_TABLES = {
    "notes": "(name TEXT PRIMARY KEY, value)",
    # Where each entry lies in the log. `owner` is the run of a method's entry, and null for one that concerns all runs.
    "entries": "(seq INTEGER PRIMARY KEY, start INT, size INT, crc INT, scan TEXT, owner TEXT)",
    "runs": "(run TEXT PRIMARY KEY, seq INT, time TEXT, method TEXT, only_reads INT)",
    # Only this table may hold a file's name or a patient's id, since `erase_scans` erases from no other.
    # `place` is the scan's position in path order. A search looks through `words`, and a blind one compares the names.
    # `about` is the eye, visit and device, as JSON.
    "files": """(scan TEXT PRIMARY KEY, place INT, patient TEXT, file TEXT, frame INT, words TEXT, patient_name TEXT,
        file_name TEXT, case_id TEXT, slice INT, held_back INT, about TEXT) WITHOUT ROWID""",
    # See `Item.row`. A case's further slices have rows that only point to their `item`, with `slices` 0.
    "items": """(run TEXT, scan TEXT, item TEXT, slices INT, driver TEXT, middle TEXT, version TEXT, image TEXT,
        kind TEXT, recorded TEXT, proposed TEXT, label TEXT, outcome TEXT, confidence REAL, rank REAL, draw INT,
        example INT, decision TEXT, decided_by TEXT, settled_by TEXT, deciders TEXT, blind INT, in_sample INT,
        referrer TEXT, grader1 TEXT, grader2 TEXT, grades TEXT, PRIMARY KEY (run, scan)) WITHOUT ROWID""",
}
_INDEXES = {
    "entries_by_scan": "entries (scan, owner)",
    "files_by_patient": "files (patient, place)",
    "files_by_case": "files (case_id, slice)",
    "held_back": "files (held_back) WHERE held_back",
    "queue": """items (run, rank, scan, kind, recorded, proposed, outcome, grader1, grader2, grades, referrer)
        WHERE kind IS NOT NULL""",
    "tally": """items (run, kind, recorded, proposed, label, outcome, grader1, grader2, grades, referrer)
        WHERE kind IS NOT NULL""",
    "sample": "items (run, draw) WHERE draw IS NOT NULL",
    "examples": "items (run, label, example) WHERE example IS NOT NULL",
}


def _path(state: Path) -> Path:
    return state / "cache" / "review.sqlite"


def _delete(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def erase_scans(state: Path, scans: Iterable[str]) -> None:
    """Erase every byte of some scans' file names and patient ids from the index, even while the page is open."""
    path = _path(state)
    if not path.exists():
        return
    with FileLock(path.with_suffix(".lock")):
        try:
            with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as connection:
                connection.execute("PRAGMA secure_delete = ON")
                erase = "DELETE FROM files WHERE scan IN (SELECT value FROM json_each(?))"
                connection.execute(erase, (json.dumps(list(scans)),))
                connection.execute("VACUUM")
                blocked = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        except sqlite3.DatabaseError:
            blocked = True
        if blocked:
            _delete(path)


class Database:
    """The SQLite file, with a connection for each thread. Servers on one state folder take turns to write."""

    def __init__(self, state: Path) -> None:
        self._path = _path(state)
        self._local = threading.local()
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        self._write_lock = FileLock(self._path.with_suffix(".lock"))
        if not self._usable():
            with self._write_lock:
                if not self._usable():
                    self._create()

    def _usable(self) -> bool:
        try:
            return self._path.exists() and self.value("PRAGMA user_version") == _VERSION
        except sqlite3.DatabaseError:
            return False

    def _create(self) -> None:
        self._local = threading.local()
        _delete(self._path)
        self._path.touch(mode=0o600)  # it names files and patients
        statements = [
            "PRAGMA journal_mode = WAL",
            *(f"CREATE TABLE {name} {columns}" for name, columns in _TABLES.items()),
            *(f"CREATE INDEX {name} ON {columns}" for name, columns in _INDEXES.items()),
            f"PRAGMA user_version = {_VERSION}",
        ]
        self._connection.executescript(";".join(statements))

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            connection = sqlite3.connect(self._path, timeout=30)
            connection.row_factory = sqlite3.Row
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -64000")
            self._local.connection = connection
        return self._local.connection

    def rows(self, query: str, /, *values: object, **named: object) -> list[sqlite3.Row]:
        """Run a query, with values by position or by name, and return its rows."""
        return self._connection.execute(query, named or values).fetchall()

    def value(self, query: str, *values: object) -> Any:
        """Run a query and return its first cell, or None."""
        return next((row[0] for row in self.rows(query, *values)), None)

    def note(self, name: str) -> Any:
        """Return a value that `set_note` stored, or None."""
        return self.value("SELECT value FROM notes WHERE name = ?", name)

    def set_note(self, name: str, value: int | str) -> None:
        """Store one value. Call it while `writing`."""
        self._connection.execute("REPLACE INTO notes VALUES (?, ?)", (name, value))

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction, with no other writer at work from its first read to its end."""
        with self._write_lock, self._connection as connection:
            yield connection

    def clear(self) -> None:
        """Empty every table."""
        with self.writing() as connection:
            for table in _TABLES:
                connection.execute(f"DELETE FROM {table}")
