"""`octfl audit verify`."""

from collections import defaultdict
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from octfl.audit.entries import parse
from octfl.audit.identity import site_name
from octfl.audit.log import BrokenLog, LogReader, require_log
from octfl.errors import InputError
from octfl.files import check_format


@dataclass(frozen=True)
class Verified:
    """A log that passed. `heads` were checked up to entry `anchored`; `torn_bytes` follow the last entry."""

    entries: int
    hash: str
    heads: int
    anchored: int
    torn_bytes: int


def _read_heads(path: Path, site: str) -> dict[int, set[str]]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a run's audit-heads.jsonl.") from None
    heads = defaultdict(set)
    for number, line in enumerate(lines, 1):
        head = parse(line) or {}
        if line.strip() and not ({"format", "site", "hash"} <= head.keys() and isinstance(head.get("length"), int)):
            raise InputError(f"{path}, line {number} is not an audit head. Give a run's audit-heads.jsonl.")
        if head.get("site") == site:
            check_format(head["format"], path)
            heads[head["length"]].add(str(head["hash"]))
    if not heads:
        raise InputError(f"{path} has no head of site {site}. Give the file of a run that the site took part in.")
    return dict(heads)


def verify_audit(state: str | PathLike[str], *, heads: str | PathLike[str] | None = None) -> Verified:
    """Check a site's hash chain.

    Args:
        state: The site's state folder.
        heads: A run's `audit-heads.jsonl`. Without it, a log cut short or rewritten whole would pass.

    Raises:
        RunError: The log is broken. The message names the first bad entry.
    """
    folder = Path(state)
    expected = _read_heads(Path(heads), site_name(folder)) if heads else {}
    if not expected:
        require_log(folder)
    reader = LogReader(folder)
    for entry in reader.entries():
        if expected.get(entry["seq"], {entry["hash"]}) != {entry["hash"]}:
            raise BrokenLog(
                f"{reader.path}: entry {entry['seq']} does not match the head in {heads}, so the log was "
                "rewritten at or before it, or the heads are another log's. Restore the log from a backup."
            )
    anchored = max(expected, default=0)
    if reader.head.length < anchored:
        raise reader.broken(f"it is missing, though {heads} counts {anchored} entries, so the log was cut short")
    return Verified(*reader.head, len(expected), anchored, len(reader.torn))
