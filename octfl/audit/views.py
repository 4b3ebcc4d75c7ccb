"""Reading a site's state: its labels and its history, with file names put back."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.audit.identity import read_index
from octfl.audit.ledger import find_run, replay
from octfl.audit.log import read_log, require_log
from octfl.errors import InputError
from octfl.progress import log
from octfl.text import natural


@dataclass(frozen=True)
class LabelRow:
    """One scan's label. `source` is `original`, `method` or `reviewer`; None is no label."""

    file: str
    frame: int
    original_label: str | None
    label: str | None
    source: str


def export_labels(state: str | PathLike[str], *, run: str | None = None) -> list[LabelRow]:
    """A run's final labels with people's decisions on top, in path order. By default, the latest run's."""
    folder = Path(state)
    ledger = replay(read_log(folder), find_run(folder, run))
    if ledger.run and not ledger.closed:
        log.warning("Run %s has not finished here, so these are its labels so far. --run picks another.", ledger.run)
    index = read_index(folder)
    rows = [
        LabelRow(index[scan][0], index[scan][1], source.label, ledger.label(scan), ledger.origin(scan))
        for scan, source in ledger.sources.items()
    ]
    return sorted(rows, key=lambda row: (natural(row.file), row.frame))


def find_scans(state: Path, name: str) -> list[str]:
    """The ids that `name` means: a file's relative path, an id, or the first six or more digits of one."""
    index = read_index(state)
    found = [scan for scan, (file, *_) in index.items() if file == name.replace("\\", "/")]
    found = found or [scan for scan in index if len(name) >= 6 and scan.startswith(name)]
    if not found:
        raise InputError(f"{state} knows no scan '{name}'. Give its id, or its path from the data folder.")
    return found


def audit_entries(
    state: str | PathLike[str], *, scan: str | None = None, run: str | None = None, actor: str | None = None
) -> Iterator[dict[str, Any]]:
    """The verified entries that match every filter given, each with its scan's `file` and `frame` added."""
    folder = Path(state)
    require_log(folder)
    index = read_index(folder)
    scans = set(find_scans(folder, scan)) if scan else None
    if run:
        find_run(folder, run)
    for entry in read_log(folder):
        if (
            (scans is None or entry["scan"] in scans)
            and run in (None, entry["run"])
            and actor in (None, entry["actor"])
        ):
            file, frame, *_ = index.get(entry["scan"], (None, None))
            yield entry | {"file": file, "frame": frame}
