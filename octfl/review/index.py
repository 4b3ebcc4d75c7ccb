"""The review page's index of the state folder, updated in a thread of its own so that the page can show progress."""

import json
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from octfl.audit.identity import read_index
from octfl.errors import InputError
from octfl.progress import log
from octfl.review.cases import ReviewQueue
from octfl.review.database import Database
from octfl.review.log_index import LogIndex, Outdated
from octfl.text import natural

_SCANS_AT_ONCE = 2000
_CHECKED_AT_ONCE = 1 << 25
"""The size in bytes above which a log is compared with its index in the background."""


class Busy(Exception):
    """The index is not up to date with the log yet."""

    def __init__(self, doing: str, share: float) -> None:
        self.doing, self.share = doing, share


class ReviewIndex:
    """The index of the log, the scans' files, and the cases of each run that someone has opened."""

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

    def review_queue(self, run: str, scans: list[str]) -> ReviewQueue:
        """Replay some scans' cases from the log itself, as far as it is indexed."""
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
        self._update_cases(found)
        return found

    def _update_cases(self, run: str) -> None:
        with self.database.writing() as connection:
            done, length = self.database.note(f"cases {run}") or 0, self.log_index.position()[0].length
            if done == length:
                return
            opened = self.database.value("SELECT seq FROM runs WHERE run = ?", run)
            scans = self.log_index.touched(run, 0 if opened > done else done)  # a new opening can change the policy
            for start in range(0, len(scans), _SCANS_AT_ONCE):
                self._report("Putting the queue in order", start / len(scans))
                some = scans[start : start + _SCANS_AT_ONCE]
                if rows := [case.row() for case in map(self.review_queue(run, some).case, some) if case]:
                    names = list(rows[0])
                    connection.executemany(f"REPLACE INTO cases ({','.join(names)}) VALUES (:{',:'.join(names)})", rows)
            self.database.set_note(f"cases {run}", length)

    def _update_files(self) -> None:
        """List the files again after any run's opening, which can bring new ones or find old ones moved."""
        with self.database.writing() as connection:
            opened = self.database.value("SELECT max(seq) FROM runs")
            if opened != self.database.note("files"):
                self._report("Listing the scans", 0)
                connection.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", self._files())
                self.database.set_note("files", opened)

    def _files(self) -> list[tuple[str, int, str, str, int]]:
        """Names are stored as JSON, since a file's name need not be valid Unicode."""
        known = sorted(read_index(self._state).items(), key=lambda item: (natural(item[1][0]), item[1][1]))
        return sorted(
            (scan, place, json.dumps(patient or [file]), json.dumps(file), frame)
            for place, (scan, (file, frame, patient, *_)) in enumerate(known)
        )
