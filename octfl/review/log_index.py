"""An index of each scan's entries in the audit log, so that they can be read without reading the rest."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from sqlite3 import Row

from octfl.audit.entries import Entry, Head
from octfl.audit.log import LOG_NAME, BrokenLog, LogReader
from octfl.review.database import Database

ProgressCallback = Callable[[str, float], None]
"""A function that is given what is being done, and the share of it that is finished."""
_BATCH, _BLOCK = 20_000, 1 << 22


class Outdated(Exception):
    """The log no longer holds the bytes that were verified and indexed."""


class LogIndex:
    """The entries' byte offsets. Each entry is verified once; from then on a checksum shows any change."""

    def __init__(self, state: Path, database: Database) -> None:
        self._state, self._database, self.path = state, database, state / LOG_NAME

    def _read(self, locations: Sequence[Row]) -> list[Entry]:
        with self.path.open("rb", buffering=0) as file:
            found = [os.pread(file.fileno(), location["size"], location["start"]) for location in locations]
        if any(zlib.crc32(content) != location["crc"] for content, location in zip(found, locations, strict=True)):
            raise Outdated
        return [json.loads(content.rstrip().rpartition(b"\n")[2].decode()) for content in found]  # past torn bytes

    def position(self) -> tuple[Head, int]:
        """Return the last entry indexed, and the offset of the byte after it."""
        last = self._database.rows("SELECT * FROM entries ORDER BY seq DESC LIMIT 1")
        if not last:
            return Head(), 0
        return Head(last[0]["seq"], self._read(last)[0]["hash"]), last[0]["start"] + last[0]["size"]

    def entries(self, scans: Sequence[str], run: str, until: int) -> list[Entry]:
        """Read the entries, up to number `until`, that a ledger of `run` needs in order to know about `scans`."""
        select = "SELECT * FROM entries INDEXED BY entries_by_scan WHERE coalesce(owner, ?2) = ?2 AND +seq <= ?3"
        query = f"""{select} AND scan IN (SELECT value FROM json_each(?1))
            UNION ALL {select} AND scan IS NULL ORDER BY seq"""
        return self._read(self._database.rows(query, json.dumps(scans), run, until))

    def history(self, scan: str, most: int) -> tuple[list[Entry], int]:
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
        while self._add_batch() == _BATCH:
            report("Verifying the audit log", self.position()[1] / self.path.stat().st_size)

    def _add_batch(self) -> int:
        with self._database.writing() as connection:
            reader = LogReader(self._state)
            reader.head, reader.offset = self.position()
            first = start = reader.offset
            locations = []
            for entry in islice(reader.entries(), _BATCH):
                owner = entry["run"] if entry["actor_type"] == "method" else None
                locations.append((entry["seq"], start, reader.offset - start, entry["scan"], owner))
                start = reader.offset
                if entry["action"] == "open":
                    run = (entry["run"], entry["seq"], entry["time"], entry["actor"])
                    connection.execute("REPLACE INTO runs VALUES (?, ?, ?, ?)", run)
            if locations:
                with self.path.open("rb") as file:
                    file.seek(first)
                    content = memoryview(file.read(start - first))
                rows = (
                    (seq, at, size, zlib.crc32(content[at - first : at - first + size]), scan, owner)
                    for seq, at, size, scan, owner in locations
                )
                connection.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
                self._database.set_note("crc", zlib.crc32(content, self._database.note("crc") or 0))
                self._database.set_note("size", start)
            return len(locations)

    def unchanged(self) -> bool:
        """Tell whether every byte that was indexed is as it was. This reads them all."""
        notes = {row["name"]: row["value"] for row in self._database.rows("SELECT * FROM notes")}
        left, crc = notes.get("size", 0), 0
        with self.path.open("rb") as file:
            while block := file.read(min(left, _BLOCK)):
                left, crc = left - len(block), zlib.crc32(block, crc)
        return (left, crc) == (0, notes.get("crc", 0))
