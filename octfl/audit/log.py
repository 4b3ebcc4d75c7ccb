"""The append-only, hash-chained file `STATE/audit.jsonl`."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from octfl.audit.entries import Draft, Entry, Head, fault, parse, seal, sha256
from octfl.errors import InputError, RunError
from octfl.files import check_format, sync_folder

LOG_NAME = "audit.jsonl"


class BrokenLog(RunError):
    """The log is not what octfl wrote."""


class LogReader:
    """Reads and verifies entries, and goes on from where it stopped. It needs no write access."""

    def __init__(self, state: Path) -> None:
        self.path = state / LOG_NAME
        self.head = Head()
        self.offset = 0
        self.torn = b""
        """The bytes after the last entry, if a crash cut a write short."""

    def broken(self, cause: str) -> BrokenLog:
        """The error for a fault at the next entry."""
        return BrokenLog(
            f"{self.path}: entry {self.head.length + 1} is bad: {cause}. Keep this file as evidence and "
            "restore the log from a backup."
        )

    def _check(self, entry: Entry) -> None:
        if self.torn and not (entry.get("action") == "recover" and entry.get("detail") == _about(self.torn)):
            raise self.broken("it is not valid JSON")
        if cause := fault(entry, self.head):
            raise self.broken(cause)
        check_format(entry.get("format"), self.path)

    def entries(self) -> Iterator[Entry]:
        """The entries not yet read."""
        self.torn = b""
        if (self.path.stat().st_size if self.path.exists() else 0) < self.offset:
            raise self.broken("the log has become shorter")
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if line == b"\n" and not self.torn:  # ends an entry that was first read without its newline
                    self.offset += 1
                elif (entry := parse(line)) is None:
                    self.torn += line
                else:
                    self._check(entry)
                    self.offset += len(self.torn) + len(line)
                    self.head, self.torn = Head(entry["seq"], entry["hash"]), b""
                    yield entry
        if self.torn.endswith(b"\n"):  # a write that was cut short never reached its newline
            raise self.broken("it is not valid JSON")


def _about(torn: bytes) -> dict[str, object]:
    return {"bytes": len(torn), "sha256": sha256(torn)}


def read_log(state: Path) -> Iterator[Entry]:
    """Every entry of a site's log, verified."""
    require_log(state)
    return LogReader(state).entries()


def require_log(state: Path) -> None:
    """Refuse a folder that is no site's state."""
    if not (state / LOG_NAME).is_file():
        raise InputError(
            f"{state} holds no {LOG_NAME}. Give a site's state folder: the 'state' of its site.yaml, or "
            "RUN/sites/NAME after a simulation."
        )


class AuditLog:
    """Appends to a site's log, beside any other writers. `listener` hears every entry once, in order."""

    def __init__(self, state: Path, site: str, listener: Callable[[Entry], None]) -> None:
        self._reader, self._site, self._listener = LogReader(state), site, listener
        self._lock = FileLock(state / "audit.lock")

    @property
    def head(self) -> Head:
        """The position that the listener has reached."""
        return self._reader.head

    def catch_up(self) -> None:
        """Hear what others have written."""
        with self._lock:
            for entry in self._reader.entries():
                self._listener(entry)

    def append(self, compose: Callable[[], Iterable[Draft]]) -> None:
        """Write the drafts that `compose` gives once the listener is up to date, and sync them to disk.

        If the write fails, as on a full disk, the file is as it was before.
        """
        with self._lock:
            self.catch_up()
            drafts = list(compose())
            if not drafts:
                return
            if self._reader.torn:
                about = _about(self._reader.torn + b"\n")
                drafts.insert(0, Draft("recover", reason="a write was cut short", detail=about))
            head, lines = self.head, []
            for draft in drafts:
                line, head = seal(draft, self._site, head)
                lines.append(line)
            self._reader.offset = self._write(b"".join(lines))
            self._reader.head, self._reader.torn = head, b""
            for line in lines:
                self._listener(json.loads(line))

    def _write(self, content: bytes) -> int:
        with self._reader.path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                content = b"\n" + content
            try:
                rest = memoryview(content)
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        if not size:
            sync_folder(self._reader.path.parent)
        return size + len(content)
