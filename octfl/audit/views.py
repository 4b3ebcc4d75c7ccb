"""Reading a site's state: its labels and its history, with file names put back."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.audit.heads import read_anchors
from octfl.audit.held_back import held_back_scans, newest_run
from octfl.audit.identity import Index, has_index, read_index
from octfl.audit.lapsing import has_lapsed, present_scans
from octfl.audit.ledger import Ledger, find_run, opened_runs, replay
from octfl.audit.log import BrokenLog, LogReader, read_log, require_log
from octfl.audit.rebuild import rebuild, round_anchor
from octfl.audit.selection import selected
from octfl.audit.withdrawn import read_withdrawn
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, natural
from octfl.data.records import Scan


@dataclass(frozen=True)
class LabelRow:
    """One scan's label. `source` is `original`, `method` or `reviewer`; None is no label, or no patient id."""

    file: str
    frame: int
    original_label: str | None
    label: str | None
    source: str
    patient: str | None


def _latest(state: Path, run: str | None) -> Ledger:
    ledger = replay(read_log(state), find_run(state, run))
    if ledger.run and not ledger.closed:
        log.warning("Run %s has not finished here, so these are its labels so far. --run picks another.", ledger.run)
    return ledger


def _at_entry(state: Path, run: str | None, entry: int) -> Ledger:
    opened = [name for seq, name in opened_runs(state) if seq <= entry]
    if run and find_run(state, run) not in opened:
        raise InputError(f"Run {run} had not begun by entry {entry}. Choose a later entry.")
    if not run and opened:
        run = opened[-1]
    reader = LogReader(state)
    ledger = replay(islice(reader.entries(), max(entry, 0)), run)
    if entry < 1 or reader.head.length != entry:
        raise InputError(f"The log in {state} has no entry {entry}. 'octfl audit show' prints their numbers.")
    return ledger


def _at_head(state: Path, run: str | None, number: int | None, heads: Path) -> Ledger:
    anchors = read_anchors(heads, state)
    fitting = [anchor for anchor in anchors if number in (None, anchor.round) and anchor.labels]
    if not fitting:
        raise InputError(
            f"{heads} has no hash of this site's labels in that round. Its last round is {anchors[-1].round}."
        )
    (ledger,) = rebuild(state, fitting[-1:])
    if run not in (None, ledger.run):
        raise InputError(f"{heads} is of run {ledger.run}, not {run}. Drop --run.")
    log.info("The labels of round %s of run %s match their hash in %s.", fitting[-1].round, ledger.run, heads)
    return ledger


def _ledger(state: Path, run: str | None, number: int | None, entry: int | None, heads: Path | None) -> Ledger:
    if entry is not None:
        if number is not None or heads:
            raise InputError("--entry goes with neither --round nor --heads. Give one or the other.")
        return _at_entry(state, run, entry)
    if heads:
        return _at_head(state, run, number, heads)
    if number is None:
        return _latest(state, run)
    run = find_run(state, run)
    if run is None:
        raise InputError(f"The log in {state} has no run yet. Drop --round.")
    (ledger,) = rebuild(state, [round_anchor(state, run, number)])
    return ledger


def _lapsed(state: Path, ledger: Ledger, index: Index) -> dict[str, Scan]:
    """Find the edits and decisions that have lapsed since the run, each with the scan that its file now holds."""
    changed = [scan for scan in ledger.sources.keys() & index.keys() if ledger.origin(scan) != "original"]
    if not changed:
        return {}
    by_place = {(scan.file, scan.frame): scan for scan in present_scans(state) or []}
    present = {scan: by_place[index[scan].place] for scan in changed if index[scan].place in by_place}
    lapsed = {scan: now for scan, now in present.items() if has_lapsed(ledger, scan, now)}
    if lapsed:
        log.warning(
            "The edit or decision on %s has lapsed, since its picture or recorded label has changed. '--run %s' gives "
            "the labels as they were.",
            counted(len(lapsed), "scan"),
            ledger.run,
        )
    return lapsed


def export_labels(
    state: str | PathLike[str],
    *,
    run: str | None = None,
    round: int | None = None,
    entry: int | None = None,
    heads: str | PathLike[str] | None = None,
    held_back: bool = False,
) -> list[LabelRow]:
    """List a run's final labels with people's decisions on top, or its labels at an earlier moment, in path order.

    The scans of patients who have withdrawn are left out. Unless a run or a moment is named, the site's files are read
    again: an edit or a decision lapses if its file now holds another scan, and an edit if its source label has changed.

    Args:
        state: The site's state folder.
        run: By default, the latest.
        round: Give the labels in force when this round ended.
        entry: Give the labels just after the log's entry of this number.
        heads: A model's `model.json` or a run's `audit-heads.jsonl`. Gives the labels behind its last round, or
            behind `round`, and checks them against its hash.
        held_back: List only the scans that the run held back. The latest run may then be an inventory too.

    Raises:
        RunError: The log is broken, or the labels do not match the hash.
    """
    folder = Path(state)
    require_log(folder)
    is_about_now = (run, round, entry, heads) == (None, None, None, None)
    if held_back and entry is None and not heads:
        run = run or newest_run(folder)
    ledger = _ledger(folder, run, round, entry, Path(heads) if heads else None)
    index = read_index(folder)
    rows = []
    erased = read_withdrawn(folder).scans - index.keys()
    wanted = held_back_scans(folder, ledger.run) if held_back else ledger.sources.keys()
    lapsed = _lapsed(folder, ledger, index) if is_about_now else {}
    for scan, source in ledger.sources.items():
        if scan in erased or scan not in wanted:
            continue
        if scan in lapsed:
            now = lapsed[scan]
            rows.append(LabelRow(now.file, now.frame, now.label, now.label, "original", now.patient))
            continue
        if scan not in index:
            raise BrokenLog(f"The index in {folder} lacks the file of scan {scan}. Restore index.json from a backup.")
        row = index[scan]
        rows.append(LabelRow(row.file, row.frame, source.label, ledger.label(scan), ledger.origin(scan), row.patient))
    return sorted(rows, key=lambda row: (natural(row.file), row.frame))


def audit_entries(
    state: str | PathLike[str],
    *,
    scan: str | None = None,
    run: str | None = None,
    actor: str | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the verified entries that match every filter given, each with its scan's `file` and `frame` added.

    Args:
        state: The site's state folder. Where it holds the log alone, `file` and `frame` are None.
        scan: A scan's id or its first six or more digits, or a file's path from the data folder.
        run: A run's id.
        actor: A method or a person, in any letter case.
        since: The first day or moment, in ISO 8601. Without an offset it is in UTC.
        until: The last day or moment.
    """
    folder = Path(state)
    entries = selected(folder, scan=scan, run=run, actor=actor, since=since, until=until)
    index = read_index(folder) if has_index(folder) else {}

    def with_file(entry: dict[str, Any]) -> dict[str, Any]:
        row = index.get(entry["scan"])
        file, frame = row.place if row else (None, None)
        return entry | {"file": file, "frame": frame}

    return map(with_file, entries)
