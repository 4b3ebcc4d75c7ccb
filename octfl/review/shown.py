"""`STATE/shown.sqlite`: who has been sent which scans' labels, so that only a truly blind choice is logged as one."""

import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.storage.versions import Version, check_version


class ShownLabels:
    """The labels that each person has seen. Those that a tab saw without a name count for each name it later gives."""

    def __init__(self, state: Path) -> None:
        path = state / "shown.sqlite"
        path.touch(mode=0o600)
        self._connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
        self._lock = threading.Lock()
        try:
            found = self._connection.execute("PRAGMA user_version").fetchone()[0]
            check_version(found or 1, Version.SHOWN_LABELS, path)
            self._connection.executescript(
                f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                PRAGMA user_version = {Version.SHOWN_LABELS};
                CREATE TABLE IF NOT EXISTS shown (person TEXT, scan TEXT, PRIMARY KEY (person, scan)) WITHOUT ROWID"""
            )
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} cannot be read ({error}). Restore it, or delete it to start afresh.") from None

    def add(self, name: str, tab: str, scans: Iterable[str]) -> None:
        """Note that a person is about to be sent the labels of `scans`."""
        person = fold(name)
        unnamed_tab = f"tab {tab}"  # no person's key, since a folded name has no space
        rows = [(person or unnamed_tab, scan) for scan in scans]
        with self._lock, self._connection as connection:
            connection.executemany("INSERT OR IGNORE INTO shown VALUES (?, ?)", rows)
            if person and tab:
                inherit = "INSERT OR IGNORE INTO shown SELECT ?, scan FROM shown WHERE person = ?"
                connection.execute(inherit, (person, unnamed_tab))

    def has(self, name: str, tab: str, scan: str) -> bool:
        """Tell whether the person was ever sent the scan's labels."""
        query = "SELECT 1 FROM shown WHERE person IN (?, ?) AND scan = ?"
        with self._lock:
            return bool(self._connection.execute(query, (fold(name), tab and f"tab {tab}", scan)).fetchall())

    def close(self) -> None:
        """Close the file."""
        with self._lock:
            self._connection.close()
