"""`octfl audit verify`: checking a log's hash chain, and its heads and labels."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from octfl.audit.heads import anchored_entries, read_anchors
from octfl.audit.log import LogReader, require_log
from octfl.audit.rebuild import rebuild
from octfl.audit.targets import read_targets
from octfl.common.errors import InputError


@dataclass(frozen=True)
class Verified:
    """The result of `verify_audit`, for a log that passed.

    Attributes:
        entries: The number of entries.
        hash: The hash of the last entry.
        heads: How many heads were checked.
        anchored: The number of the last entry that a head covers.
        torn_bytes: The length of an unfinished write after the last entry.
        recoveries: How many earlier crashes the log records.
    """

    entries: int
    hash: str
    heads: int
    anchored: int
    torn_bytes: int
    recoveries: int


def verify_audit(
    state: str | PathLike[str], *, heads: str | PathLike[str] | None = None, labels: bool = False
) -> Verified:
    """Check a site's hash chain, in constant memory.

    Args:
        state: The site's state folder, or any folder with a copy of its `audit.jsonl`.
        heads: A run's `audit-heads.jsonl` or a model's `model.json`. Without it, a log cut short or rewritten whole
            would pass.
        labels: Also rebuild the labels behind each head, and check them and their soft targets against their hashes.
            This takes a second pass, and memory for each scan.

    Raises:
        RunError: The log is broken. The message names the first bad entry.
    """
    folder = Path(state)
    if labels and not heads:
        raise InputError("--labels checks the labels against the hashes in a run's heads. Give --heads too.")
    anchors = read_anchors(Path(heads), folder) if heads else []
    if not anchors:
        require_log(folder)
    reader = LogReader(folder)
    recoveries = sum(entry["action"] == "recover" for entry in anchored_entries(reader, anchors))
    if labels:
        for ledger in rebuild(folder, anchors):
            if ledger.targets:
                read_targets(folder, ledger.targets)
    anchored = max((anchor.length for anchor in anchors), default=0)
    return Verified(
        entries=reader.head.length,
        hash=reader.head.hash,
        heads=len(anchors),
        anchored=anchored,
        torn_bytes=len(reader.torn),
        recoveries=recoveries,
    )
