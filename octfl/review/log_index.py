"""An index of each scan's entries in the audit log, so that they can be read without reading the rest."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from sqlite3 import Row

from octfl.audit.entries import ACCOUNT_ACTIONS, Entry, Head
from octfl.audit.log import LOG_NAME, BrokenLog, LogReader
from octfl.review.database import Database

ProgressCallback = Callable[[str, float], None]
"""A function that is given what is being done, and the share of it that is finished."""
_ENTRIES_PER_BATCH = 20_000
_BLOCK_BYTES = 1 << 22


class Outdated(Exception):
    """The log no longer holds the bytes that were verified and indexed."""


def _owner(entry: Entry) -> str | None:
    """Name the one run that an entry concerns. None stands for every run, and the empty name for none."""
    if entry["action"] in ACCOUNT_ACTIONS:
        return ""
    return entry["run"] if entry["actor_type"] == "method" else None


class LogIndex:
    """The entries' byte offsets. Each entry is verified once; from then on a checksum shows any change."""

    def __init__(self, state: Path, database: Database) -> None:
        self._state = state
        self._database = database
        self.path = state / LOG_NAME

    def _read(self, locations: Sequence[Row]) -> list[Entry]:
        entries = []
        with self.path.open("rb", buffering=0) as file:
            for location in locations:
                content = os.pread(file.fileno(), location["size"], location["start"])
                if zlib.crc32(content) != location["crc"]:
                    raise Outdated
                last_line = content.rstrip().rpartition(b"\n")[2]  # a `recover` entry's bytes begin with the torn ones
                entries.append(json.loads(last_line.decode()))
        return entries

    def head(self) -> Head:
        """Return the last entry indexed."""
        head, _ = self.position()
        return head

    def position(self) -> tuple[Head, int]:
        """Return the last entry indexed, and the offset of the byte after it."""
        locations = self._database.rows("SELECT * FROM entries ORDER BY seq DESC LIMIT 1")
        if not locations:
            return Head(), 0
        (location,) = locations
        (entry,) = self._read(locations)
        return Head(entry["seq"], entry["hash"]), location["start"] + location["size"]

    def entries(self, scans: Sequence[str], run: str, until: int) -> list[Entry]:
        """Read the entries, up to number `until`, that a ledger of `run` needs in order to know about `scans`."""
        select = "SELECT * FROM entries INDEXED BY entries_by_scan WHERE coalesce(owner, ?2) = ?2 AND +seq <= ?3"
        query = f"""{select} AND scan IN (SELECT value FROM json_each(?1))
            UNION ALL {select} AND scan IS NULL ORDER BY seq"""
        return self._read(self._database.rows(query, json.dumps(scans), run, until))

    def history(self, scan: str, most: int | None = None) -> tuple[list[Entry], int]:
        """Read a scan's latest entries from all runs, latest first, and count all that it has."""
        locations = self._database.rows("SELECT * FROM entries WHERE scan = ? ORDER BY seq DESC", scan)
        return self._read(locations[:most]), len(locations)

    def touched(self, run: str, after: int) -> list[str]:
        """List the scans with entries past `after` that matter to `run`."""
        query = "SELECT scan FROM entries NOT INDEXED WHERE seq > ? AND (owner IS NULL OR owner = ?)"
        return sorted({row[0] for row in self._database.rows(f"{query} AND scan IS NOT NULL", after, run)})

    def catch_up(self, report: ProgressCallback) -> None:
        """Verify and index the entries that are new. It takes no lock on the log, so that no job waits for it."""
        with suppress(BrokenLog):  # a write in progress can look like damage, but only once
            return self._catch_up(report)
        return self._catch_up(report)

    def _catch_up(self, report: ProgressCallback) -> None:
        while self._add_batch() == _ENTRIES_PER_BATCH:
            _, offset = self.position()
            report("Verifying the audit log", offset / self.path.stat().st_size)

    def _add_batch(self) -> int:
        """Verify and index the next batch of entries, and return their number."""
        with self._database.writing() as connection, self.path.open("rb") as file:
            reader = LogReader(self._state, after=self.position())
            file.seek(reader.offset)
            total_crc = self._database.note("crc") or 0
            start = reader.offset
            rows = []
            for entry in islice(reader.entries(), _ENTRIES_PER_BATCH):
                content = file.read(reader.offset - start)
                total_crc = zlib.crc32(content, total_crc)
                rows.append((entry["seq"], start, len(content), zlib.crc32(content), entry["scan"], _owner(entry)))
                start = reader.offset
                if entry["action"] == "open":
                    run = (entry["run"], entry["seq"], entry["time"], entry["actor"], "only_reads" in entry["detail"])
                    connection.execute("REPLACE INTO runs VALUES (?, ?, ?, ?, ?)", run)
            if rows:
                connection.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
                self._database.set_note("crc", total_crc)
                self._database.set_note("size", start)
            return len(rows)

    def unchanged(self) -> bool:
        """Tell whether every byte that was indexed is as it was. This reads them all."""
        notes = {row["name"]: row["value"] for row in self._database.rows("SELECT * FROM notes")}
        left = notes.get("size", 0)
        crc = 0
        with self.path.open("rb") as file:
            while block := file.read(min(left, _BLOCK_BYTES)):
                left -= len(block)
                crc = zlib.crc32(block, crc)
        return left == 0 and crc == notes.get("crc", 0)
