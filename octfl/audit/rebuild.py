"""The labels as they stood in a past round, rebuilt from the log and checked against their hashes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from octfl.audit.entries import Entry
from octfl.audit.heads import Anchor, anchored_entries, verify_chain
from octfl.audit.ledger import Ledger
from octfl.audit.log import BrokenLog, LogReader, skim, skim_action
from octfl.common.errors import InputError


def round_anchor(state: Path, run: str, number: int) -> Anchor:
    """Find where a round began and ended, by the log alone. Of a round that was begun twice, the later counts."""
    start = None
    last = None
    rounds = set()
    for entry in skim(state, run):
        if entry["run"] != run or entry["round"] is None:
            continue
        rounds.add(entry["round"])
        if entry["round"] == number:
            last = entry
            if entry["action"] == "begin":
                start = entry["seq"]
    if start is None or last is None:
        known = f"Choose one that it took part in, from {min(rounds)} to {max(rounds)}" if rounds else "It began none"
        raise InputError(f"The site in {state} has no round {number} of run {run}. {known}.")
    return Anchor(last["site"], last["seq"], last["hash"], number, start)


def _check_labels_hash(ledger: Ledger, expected: str | None, entry: Entry, path: Path) -> None:
    if expected is not None and ledger.labels_hash() != expected:
        raise BrokenLog(
            f"{path}: the labels rebuilt up to entry {entry['seq']} do not match the hash on record, so they are not "
            "those that the run used, or the record was altered. Keep both as evidence."
        )


def _run_of(state: Path, anchors: Sequence[Anchor]) -> str | None:
    """Find the one run in whose rounds all the anchors lie."""
    run_begun_at = {entry["seq"]: entry["run"] for entry in skim_action(state, "begin")}
    runs = {run_begun_at.get(anchor.round_start) for anchor in anchors}
    ends_before_start = any((anchor.round_start or 0) > anchor.length for anchor in anchors)
    if len(runs) != 1 or None in runs or ends_before_start:
        verify_chain(state, anchors)  # a broken log is the likelier cause
        raise InputError("The heads do not name the rounds of one run in this log. Give one run's file, unchanged.")
    return runs.pop()


def rebuild(state: Path, anchors: Sequence[Anchor]) -> Iterator[Ledger]:
    """Yield the ledger that the run trained on at each of its anchors. It reads no further than the last.

    A round sees the whole log up to its `begin` entry, and after that only what its own method logs.
    """
    reader = LogReader(state)
    whole = Ledger(_run_of(state, anchors))
    starts = {anchor.round_start for anchor in anchors}
    ends = defaultdict(list)
    for anchor in anchors:
        ends[anchor.length].append(anchor)
    views: dict[int | None, Ledger] = {}  # what each round under way sees, by its `begin` entry
    for entry in anchored_entries(reader, anchors):
        whole.apply(entry)
        if entry["run"] == whole.run and entry["actor_type"] == "method":
            for view in views.values():
                view.apply(entry)
        if entry["seq"] in starts:
            _check_labels_hash(whole, entry["detail"].get("labels"), entry, reader.path)
            views[entry["seq"]] = whole.copy()
        if entry["seq"] in ends:
            for anchor in ends.pop(entry["seq"]):
                _check_labels_hash(views[anchor.round_start], anchor.labels, entry, reader.path)
                yield views[anchor.round_start]
            if not ends:
                return
            still_needed = {anchor.round_start for pending in ends.values() for anchor in pending}
            views = {start: view for start, view in views.items() if start in still_needed}
