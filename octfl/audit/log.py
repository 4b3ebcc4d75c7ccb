"""The append-only, hash-chained file `STATE/audit.jsonl`."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
from filelock import FileLock

from octfl.audit.canonical import schema_mismatch
from octfl.audit.entries import Draft, Entry, Head, chain_error, entry_error, hashed_line, parse, parse_hashed, sha256
from octfl.common.errors import InputError, RunError
from octfl.storage.files import sync_folder

LOG_NAME = "audit.jsonl"
_BYTES_READ_UNDER_LOCK = 2**20
_MAX_TORN_LINES = 100  # each takes another crash, during the recovery from the one before


class BrokenLog(RunError):
    """The log is not what octfl wrote."""


class LogReader:
    """A reader that verifies entries, and goes on from where it stopped. It needs no write access.

    A caller that has verified the log up to some head and byte offset can go on from `after` them.
    """

    def __init__(self, state: Path, after: tuple[Head, int] | None = None) -> None:
        self.path = state / LOG_NAME
        self.head, self.offset = after or (Head(), 0)
        self.torn = b""
        """The bytes after the last entry, if a crash cut a write short."""

    def broken(self, cause: str) -> BrokenLog:
        """Build the error for a fault at the next entry."""
        return BrokenLog(
            f"{self.path}: entry {self.head.length + 1} is bad: {cause}. Keep this file as evidence and "
            "restore the log from a backup."
        )

    def size(self) -> int:
        """Return the file's length in bytes."""
        return self.path.stat().st_size if self.path.exists() else 0

    def _read_line(self, line: bytes) -> Entry | None:
        """Verify the next line and move past it. A line that is not JSON is added to `torn`, and gives None."""
        entry = parse_hashed(line)
        cause = None
        if entry is None:
            if line == b"\n" and not self.torn:  # ends an entry that was first read without its newline
                self.offset += 1
                return None
            entry = parse(line)
            if entry is None:
                self.torn += line
                return None
            cause = entry_error(entry, self.path)
        if self.torn and not _accounts_for(entry, self.torn):
            raise self.broken("it is not valid JSON")
        cause = cause or chain_error(entry, self.head)
        if cause:
            raise self.broken(cause)
        self.offset += len(self.torn) + len(line)
        self.head = Head(entry["seq"], entry["hash"])
        self.torn = b""
        return entry

    def entries(self) -> Iterator[Entry]:
        """Yield the entries not yet read."""
        self.torn = b""
        if self.size() < self.offset:
            raise self.broken("the log has become shorter")
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                entry = self._read_line(line)
                if entry:
                    yield entry
                elif self.torn.count(b"\n") > _MAX_TORN_LINES:
                    raise self.broken("it is not valid JSON")
                if not line.endswith(b"\n"):  # reading on could take the rest of a write under way for a new line
                    break
        last = self.torn.rpartition(b"\n")[2]  # a write that was cut short never reached its newline
        if self.torn and not (last and _could_be_torn(last)):
            raise self.broken("it is not valid JSON")


def _could_be_torn(tail: bytes) -> bool:
    """Tell whether a write that was cut short can end in `tail`. After a whole entry it leaves only zeros."""
    text = tail.rstrip(b"\0").decode(errors="replace")
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return True
    return not isinstance(value, dict) or (end == len(text) and tail.endswith(b"\0"))


def _torn_detail(torn: bytes) -> dict[str, object]:
    return {"bytes": len(torn), "sha256": sha256(torn)}


def _accounts_for(entry: Entry, torn: bytes) -> bool:
    """Tell whether `entry` is the `recover` entry that records these torn bytes."""
    return entry.get("action") == "recover" and entry.get("detail") == _torn_detail(torn)


def read_log(state: Path) -> Iterator[Entry]:
    """Yield every entry of a site's log, verified."""
    require_log(state)
    return LogReader(state).entries()


def skim(state: Path, word: str) -> Iterator[Entry]:
    """Yield the entries that hold `word` as a whole JSON string. Follow it with a pass that verifies the chain."""
    require_log(state)
    wanted = json.dumps(word).encode()
    with (state / LOG_NAME).open("rb", buffering=2**20) as file:
        for line in file:
            if wanted in line:
                entry = parse_hashed(line) or parse(line)
                if entry and "hash" in entry and not schema_mismatch(entry):
                    yield entry


def skim_action(state: Path, action: str) -> Iterator[Entry]:
    """Yield the entries that have this action. Like `skim`, it does not verify the chain."""
    return (entry for entry in skim(state, action) if entry["action"] == action)


def require_entry(state: Path, entry_hash: str | None) -> None:
    """Refuse a log that lacks an entry which it once held. A log cut at the end of a line verifies by itself."""
    if entry_hash and not ((state / LOG_NAME).is_file() and any(skim(state, entry_hash))):
        raise BrokenLog(
            f"{state / LOG_NAME} lacks entries that the run has already seen: it was cut short, or is an older copy. "
            "Restore the state folder from its latest backup, or start a new run."
        )


def require_log(state: Path) -> None:
    """Refuse a folder that is no site's state."""
    if state.name == LOG_NAME and state.is_file():
        raise InputError(f"{state} is the log itself. Give the folder that holds it.")
    if not (state / LOG_NAME).is_file():
        raise InputError(
            f"{state} holds no {LOG_NAME}. Give a site's state folder: the 'state' of its site.yaml, or "
            "RUN/sites/NAME after a simulation."
        )


class AuditLog:
    """A writer of a site's log, safe beside other writers. `listener` is given every entry once, in order.

    With `after`, it is given only the entries that follow that head and byte offset.
    """

    def __init__(
        self, state: Path, site: str, listener: Callable[[Entry], None], after: tuple[Head, int] | None = None
    ) -> None:
        self._reader = LogReader(state, after)
        self._site = site
        self._listener = listener
        self._file_lock = FileLock(state / "audit.lock")
        self._thread_lock = threading.RLock()

    @property
    def head(self) -> Head:
        """The position that the listener has reached."""
        return self._reader.head

    def _read_without_lock(self) -> None:
        """Read the bulk without the lock, so that a long log keeps no other writer waiting."""
        with self._file_lock:
            settled = self._reader.size()
        if settled - self._reader.offset > 2 * _BYTES_READ_UNDER_LOCK:
            for entry in self._reader.entries():
                self._listener(entry)
                if self._reader.offset > settled - _BYTES_READ_UNDER_LOCK:
                    break

    def catch_up(self) -> None:
        """Give the listener what others have written."""
        self.append(lambda: [])

    def append(self, compose: Callable[[], Iterable[Draft]]) -> list[Draft]:
        """Write the drafts that `compose` gives once the listener is up to date, sync them to disk, and return them.

        If the write fails, as on a full disk, the file is as it was before.
        """
        with self._thread_lock:
            self._read_without_lock()
            with self._file_lock:
                for entry in self._reader.entries():
                    self._listener(entry)
                drafts = list(compose())
                if drafts:
                    self._add(drafts)
        return drafts

    def _add(self, drafts: list[Draft]) -> None:
        if self._reader.torn:
            detail = _torn_detail(self._reader.torn + b"\n")
            drafts = [Draft("recover", reason="a write was cut short", detail=detail), *drafts]
        head = self.head
        lines = []
        for draft in drafts:
            line, head = hashed_line(draft, self._site, head)
            lines.append(line)
        self._reader.offset = self._write(b"".join(lines))
        self._reader.head = head
        self._reader.torn = b""
        for line in lines:
            self._listener(msgspec.json.decode(line))

    def _write(self, content: bytes) -> int:
        """Append `content` on a new line, whole or not at all, and return the file's new size."""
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
