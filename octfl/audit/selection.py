"""Picking entries by scan, run, actor and date."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import lru_cache
from pathlib import Path

from octfl.audit.entries import Entry
from octfl.audit.identity import has_index, read_index
from octfl.audit.ledger import find_run
from octfl.audit.log import read_log
from octfl.common.errors import InputError
from octfl.common.text import fold

_ID_PREFIX = re.compile(r"[0-9a-f]{6,32}")


def _plain_path(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def find_scans(state: Path, name: str, *, folders: bool = False) -> list[str]:
    """Find the ids that `name` means: a file's relative path, an id, or the first six or more digits of one.

    With `folders`, it may also be the path of a folder of several scans.
    """
    paths = {scan: _plain_path(row.file) for scan, row in read_index(state).items()}
    wanted = _plain_path(name)
    found = [scan for scan, path in paths.items() if path == wanted]
    if not found and _ID_PREFIX.fullmatch(name):
        found = [scan for scan in paths if scan.startswith(name)]
    if folders and not found:
        inside = [scan for scan, path in paths.items() if path.startswith(f"{wanted.rstrip('/')}/")]
        found = inside if len(inside) > 1 else []
    if not found:
        raise InputError(f"{state} knows no scan '{name}'. Give its id, or its path from the data folder.")
    return found


def _timestamp(given: str | date, option: str, time_of_day: time) -> str:
    """Convert a bound to the form of the log's times, which sort as text. A bare day takes `time_of_day`."""
    text = str(given).strip()
    try:
        moment = datetime.fromisoformat(text)
        with suppress(ValueError):
            moment = datetime.combine(date.fromisoformat(text), time_of_day)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat(timespec="milliseconds")
    except (ValueError, OverflowError):
        raise InputError(
            f"{option} '{given}' is not a date. Write it as 2025-03-31 or 2025-03-31T14:00+02:00."
        ) from None


def selected(
    state: Path,
    *,
    scan: str | None = None,
    run: str | None = None,
    actor: str | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
) -> Iterator[Entry]:
    """Yield the verified entries that match every filter. It reads to the end, since a clock can step back."""
    entries = read_log(state)
    if scan is not None and _ID_PREFIX.fullmatch(scan) and not has_index(state):
        entries = (entry for entry in entries if (entry["scan"] or "").startswith(scan))
    elif scan is not None:
        scans = set(find_scans(state, scan))
        entries = (entry for entry in entries if entry["scan"] in scans)
    if run is not None:
        find_run(state, run)
        entries = (entry for entry in entries if entry["run"] == run)
    first = "" if since is None else _timestamp(since, "--since", time.min)
    last = "~" if until is None else _timestamp(until, "--until", time.max)  # "~" sorts after every time
    if first > last:
        raise InputError(f"--since {since} is later than --until {until}. Swap them.")
    entries = (entry for entry in entries if first <= entry["time"] <= last)
    if actor is not None:
        folded = lru_cache(maxsize=256)(fold)
        entries = (entry for entry in entries if folded(entry["actor"]) == folded(actor))
    return entries
