"""The review page's index of the state folder, updated in a thread of its own so that the page can show progress."""

import json
import threading
import time
import unicodedata
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from octfl.audit.held_back import held_back_scans
from octfl.audit.identity import INDEX_FILE, Cases, read_cases, read_index
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import natural
from octfl.review.database import Database
from octfl.review.items import ReviewQueue
from octfl.review.log_index import LogIndex, Outdated

_SCANS_PER_BATCH = 2000
_MAX_BYTES_CHECKED_AT_START = 1 << 25
"""The size in bytes above which a log is compared with its index in the background."""


def searchable(text: str) -> str:
    """Put text into the form in which a search compares it."""
    return unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).casefold().replace("\\", "/")


def last_part(path: str) -> str:
    """Return a path without its folders."""
    return path.rstrip("/").rpartition("/")[2]


def _batches(cases: list[list[str]]) -> Iterator[list[list[str]]]:
    """Divide cases into batches of about `_SCANS_PER_BATCH` scans."""
    batch = []
    scans = 0
    for case in cases:
        batch.append(case)
        scans += len(case)
        if scans >= _SCANS_PER_BATCH:
            yield batch
            batch = []
            scans = 0
    if batch:
        yield batch


def _insert(connection: Connection, table: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        names = list(rows[0])
        connection.executemany(f"REPLACE INTO {table} ({','.join(names)}) VALUES (:{',:'.join(names)})", rows)


class Busy(Exception):
    """The index is not up to date with the log yet."""

    def __init__(self, doing: str, share: float) -> None:
        self.doing = doing
        self.share = share


class ReviewIndex:
    """The index of the log, the scans' files, and the items of each run that someone has opened."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self.database = Database(state)
        self.log_index = LogIndex(state, self.database)
        self._worker = ThreadPoolExecutor(1, "octfl-review")
        self._closed = False
        self._id_starts: dict[str, list[str]] = {}
        self._reset_progress()
        if self.log_index.path.stat().st_size <= _MAX_BYTES_CHECKED_AT_START:
            self._start_over_if_log_changed()
        else:
            threading.Thread(target=self._start_over_if_log_changed, daemon=True).start()

    def _start_over_if_log_changed(self) -> None:
        if not self.log_index.unchanged():
            self.start_over()

    def start_over(self) -> None:
        """Have the whole log verified and indexed again."""
        self._worker.submit(self._forget)

    def _forget(self) -> None:
        path = self.log_index.path
        log.warning("%s was changed or replaced since the review page last read it. Reading it again.", path)
        self.database.clear()

    def close(self) -> None:
        """Stop at the end of the current batch. The next start goes on from there."""
        self._closed = True
        self._worker.shutdown(cancel_futures=True)

    def sync(self, run: str | None, timeout: float | None = 0.5) -> str:
        """Index all that was logged so far, and return `run`, or else the latest.

        Raises:
            Busy: It takes more than `timeout` seconds. The work goes on.
        """
        work = self._worker.submit(self._refresh, run)
        try:
            return work.result(timeout)
        except TimeoutError:
            work.cancel()  # only if it is still waiting behind other work
            raise Busy(*self._progress) from None

    def slices(self, case: str) -> list[str]:
        """List a case's scans in slice order."""
        return [row[0] for row in self.database.rows("SELECT scan FROM files WHERE case_id = ? ORDER BY slice", case)]

    def id_starts(self) -> list[str]:
        """List the first two characters of the patients' ids. They are read again only when the files change."""
        stamp = self.database.note("files")
        starts = self._id_starts.get(stamp)
        if starts is None:
            query = "SELECT DISTINCT substr(patient_name, 1, 2) FROM files WHERE patient_name NOT NULL"
            starts = sorted(row[0] for row in self.database.rows(query))
            self._id_starts = {stamp: starts}
        return starts

    def review_queue(self, run: str, scans: list[str]) -> ReviewQueue:
        """Replay some scans' items from the log itself, as far as it is indexed."""
        return ReviewQueue(run, self.log_index.entries(scans, run, self.log_index.head().length))

    def _reset_progress(self) -> None:
        self._progress = "Reading the audit log", 0.0
        self._last_logged = time.monotonic()

    def _report_progress(self, doing: str, share: float) -> None:
        if self._closed:
            raise CancelledError
        self._progress = doing, share
        if time.monotonic() - self._last_logged > 5:
            log.info("%s: %.0f%%", doing, 100 * share)
            self._last_logged = time.monotonic()

    def _refresh(self, run: str | None) -> str:
        self._reset_progress()
        with suppress(Outdated):
            return self._update(run)
        self._forget()
        return self._update(run)

    def _update(self, run: str | None) -> str:
        self.log_index.catch_up(self._report_progress)
        latest_first = "SELECT run FROM runs WHERE ?1 IS NULL OR run = ?1 ORDER BY only_reads, seq DESC"
        found = self.database.value(latest_first, run)
        if found is None:
            cause = f"has no run '{run}'. Choose another" if run else "holds no run yet. Run a job at this site first"
            raise InputError(f"{self.log_index.path} {cause}.")
        self._update_files()
        self._update_held_back()
        self._update_items(found)
        return found

    def _update_items(self, run: str) -> None:
        """Replay the items that the entries since the last update concern."""
        with self.database.writing() as connection:
            updated_to = self.database.note(f"items {run}") or 0
            length = self.log_index.head().length
            if updated_to == length:
                return
            opened_at = self.database.value("SELECT seq FROM runs WHERE run = ?", run)
            after = 0 if opened_at > updated_to else updated_to  # a new opening can change the policy
            cases = self.cases_of(self.log_index.touched(run, after))
            done = 0
            for batch in _batches(cases):
                self._report_progress("Putting the queue in order", done / len(cases))
                self._store(connection, run, batch)
                done += len(batch)
            self.database.set_note(f"items {run}", length)

    def cases_of(self, scans: list[str]) -> list[list[str]]:
        """List the slices of each case that holds any of `scans`."""
        query = """SELECT case_id, scan FROM files WHERE case_id IN
            (SELECT case_id FROM json_each(?) CROSS JOIN files ON scan = value) ORDER BY case_id, slice"""
        by_case = groupby(self.database.rows(query, json.dumps(scans)), itemgetter("case_id"))
        return [[row["scan"] for row in rows] for _, rows in by_case]

    def _store(self, connection: Connection, run: str, cases: list[list[str]]) -> None:
        queue = self.review_queue(run, [scan for case in cases for scan in case])
        rows = [row for case in cases for item in queue.items(case) for row in item.rows()]
        _insert(connection, "items", rows)

    def _update_files(self) -> None:
        """List the files again when the site's index changes. Its cases may have too, so the items start afresh."""
        with self.database.writing() as connection:
            stat = (self._state / INDEX_FILE).stat()
            stamp = f"{stat.st_size} {stat.st_mtime_ns}"
            if stamp == self.database.note("files"):
                return
            self._report_progress("Listing the scans", 0)
            connection.execute("DELETE FROM files")
            connection.execute("DELETE FROM items")
            connection.execute("DELETE FROM notes WHERE name LIKE 'items %' OR name = 'held back'")
            cases = read_cases(self._state)
            _insert(connection, "files", self._file_rows(cases))
            self.database.set_note("cases", len(cases))
            self.database.set_note("files", stamp)

    def _update_held_back(self) -> None:
        """Mark the scans that the newest run holds back, which are the site's test set as it is now."""
        with self.database.writing() as connection:
            stamp = self.database.value("SELECT max(seq) FROM runs")
            if stamp == self.database.note("held back"):
                return
            held_back = json.dumps(sorted(held_back_scans(self._state)))
            connection.execute("UPDATE files SET held_back = 0 WHERE held_back")
            mark = "UPDATE files SET held_back = 1 WHERE scan IN (SELECT value FROM json_each(?))"
            connection.execute(mark, (held_back,))
            self.database.set_note("held back", stamp)

    def _file_rows(self, cases: Cases) -> list[dict[str, Any]]:
        """Build the rows of the `files` table. Names are stored as JSON, since they need not be valid Unicode."""
        index = read_index(self._state)
        in_path_order = sorted(index, key=lambda scan: (natural(index[scan].file), index[scan].frame))
        in_case = {scan: (case, number) for case, scans in cases.items() for number, scan in enumerate(scans)}
        rows = []
        for place, scan in enumerate(in_path_order):
            row = index[scan]
            patient = searchable(row.patient or "")
            file = searchable(row.file)
            case, slice_number = in_case.get(scan, (scan, 0))  # a single scan is a case of one slice
            columns = {
                "scan": scan,
                "place": place,
                "patient": json.dumps(row.patient or [row.file]),  # a list marks a file that stands in for a patient
                "file": json.dumps(row.file),
                "frame": row.frame,
                "words": f"{patient}\n{file}",
                "patient_name": last_part(patient) or None,
                "file_name": last_part(file),
                "case_id": case,
                "slice": slice_number,
                "held_back": False,
                "about": json.dumps({"eye": row.eye, "visit": row.visit, "device": row.device}),
            }
            rows.append(columns)
        return sorted(rows, key=itemgetter("scan"))
