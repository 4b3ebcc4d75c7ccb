"""The review page's index of the state folder, updated in a thread of its own so that the page can show progress."""

import json
import threading
import time
import unicodedata
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from sqlite3 import Connection

from octfl.audit.identity import read_cases, read_index
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import natural
from octfl.review.database import Database
from octfl.review.items import ReviewQueue
from octfl.review.log_index import LogIndex, Outdated

_SCANS_AT_ONCE = 2000
_CHECKED_AT_ONCE = 1 << 25
"""The size in bytes above which a log is compared with its index in the background."""


def searchable(text: str) -> str:
    """Put text into the form in which a search compares it."""
    return unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).casefold().replace("\\", "/")


class Busy(Exception):
    """The index is not up to date with the log yet."""

    def __init__(self, doing: str, share: float) -> None:
        self.doing, self.share = doing, share


class ReviewIndex:
    """The index of the log, the scans' files, and the items of each run that someone has opened."""

    def __init__(self, state: Path) -> None:
        self._state, self.database = state, Database(state)
        self.log_index = LogIndex(state, self.database)
        self._worker = ThreadPoolExecutor(1, "octfl-review")
        self._progress, self._said, self._closed = ("Reading the audit log", 0.0), time.monotonic(), False
        if self.log_index.path.stat().st_size <= _CHECKED_AT_ONCE:
            self._compare()
        else:
            threading.Thread(target=self._compare, daemon=True).start()

    def _compare(self) -> None:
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

    def sync(self, run: str | None, timeout: float = 0.5) -> str:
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

    def review_queue(self, run: str, scans: list[str]) -> ReviewQueue:
        """Replay some scans' items from the log itself, as far as it is indexed."""
        return ReviewQueue(run, self.log_index.entries(scans, run, self.log_index.position()[0].length))

    def _report(self, doing: str, share: float) -> None:
        if self._closed:
            raise CancelledError
        self._progress = doing, share
        if time.monotonic() - self._said > 5:
            log.info("%s: %.0f%%", doing, 100 * share)
            self._said = time.monotonic()

    def _refresh(self, run: str | None) -> str:
        self._progress, self._said = ("Reading the audit log", 0.0), time.monotonic()
        with suppress(Outdated):
            return self._update(run)
        self._forget()
        return self._update(run)

    def _update(self, run: str | None) -> str:
        self.log_index.catch_up(self._report)
        found = self.database.value("SELECT run FROM runs WHERE ?1 IS NULL OR run = ?1 ORDER BY seq DESC", run)
        if found is None:
            cause = f"has no run '{run}'. Choose another" if run else "holds no run yet. Run a job at this site first"
            raise InputError(f"{self.log_index.path} {cause}.")
        self._update_files()
        self._update_items(found)
        return found

    def _update_items(self, run: str) -> None:
        with self.database.writing() as connection:
            done, length = self.database.note(f"items {run}") or 0, self.log_index.position()[0].length
            if done == length:
                return
            opened = self.database.value("SELECT seq FROM runs WHERE run = ?", run)
            touched = self.log_index.touched(run, 0 if opened > done else done)  # a new opening can change the policy
            query = """SELECT case_id, scan FROM files WHERE case_id IN
                (SELECT case_id FROM json_each(?) CROSS JOIN files ON scan = value) ORDER BY case_id, slice"""
            found = groupby(self.database.rows(query, json.dumps(touched)), itemgetter(0))
            cases, some = [[row[1] for row in slices] for _, slices in found], list[list[str]]()
            size = 0
            for number, case in enumerate(cases, 1):
                some.append(case)
                if (size := size + len(case)) >= _SCANS_AT_ONCE or number == len(cases):
                    self._report("Putting the queue in order", (number - len(some)) / len(cases))
                    self._store(connection, run, some)
                    some, size = [], 0
            self.database.set_note(f"items {run}", length)

    def _store(self, connection: Connection, run: str, cases: list[list[str]]) -> None:
        queue = self.review_queue(run, [scan for case in cases for scan in case])
        if rows := [row for case in cases for item in queue.items(case) for row in item.rows()]:
            names = list(rows[0])
            connection.executemany(f"REPLACE INTO items ({','.join(names)}) VALUES (:{',:'.join(names)})", rows)

    def _update_files(self) -> None:
        """List the files again when the site's index changes. Its cases may have too, so the items start afresh."""
        with self.database.writing() as connection:
            stat = (self._state / "index.json").stat()
            if (stamp := f"{stat.st_size} {stat.st_mtime_ns}") == self.database.note("files"):
                return
            self._report("Listing the scans", 0)
            for table in ("files", "items", "notes WHERE name LIKE 'items %'"):
                connection.execute(f"DELETE FROM {table}")
            cases = read_cases(self._state)
            connection.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._files(cases))
            self.database.set_note("cases", len(cases))
            self.database.set_note("files", stamp)

    def _files(self, cases: dict[str, list[str]]) -> list[tuple[object, ...]]:
        """Names are stored as JSON, since a file's name need not be valid Unicode. A lone scan is a case of one."""
        known = sorted(read_index(self._state).items(), key=lambda item: (natural(item[1][0]), item[1][1]))
        in_case = {scan: (case, number) for case, scans in cases.items() for number, scan in enumerate(scans)}
        rows: list[tuple[object, ...]] = []
        for place, (scan, (file, frame, patient, *_)) in enumerate(known):
            names = json.dumps(patient or [file]), json.dumps(file)
            words = searchable(f"{patient or ''}\n{file}")
            rows.append((scan, place, *names, frame, words, *in_case.get(scan, (scan, 0))))
        return sorted(rows)
