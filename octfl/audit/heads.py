"""The positions in a site's log that are kept elsewhere: a run's `audit-heads.jsonl`, or a model's `model.json`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from octfl.audit.entries import Entry, parse
from octfl.audit.identity import site_name
from octfl.audit.log import LOG_NAME, BrokenLog, LogReader, require_log, skim, skim_action
from octfl.common.errors import InputError
from octfl.storage.versions import Version, check_version

_REMEDY = "Give a run's audit-heads.jsonl or a model's model.json"


@dataclass(frozen=True)
class Anchor:
    """An audit head that anchors the log from outside: where it stood when a round ended.

    Attributes:
        round_start: The number of the round's `begin` entry. People's later entries do not count in the round.
        labels: The hash of the labels in force, if it is on record.
    """

    site: str
    length: Annotated[int, msgspec.Meta(ge=1)]
    hash: str
    round: int | None = None
    round_start: int | None = None
    labels: str | None = None


def _site(state: Path) -> str:
    """Find the site's name, from the log itself if an auditor holds a copy of that alone."""
    try:
        return site_name(state)
    except InputError:
        require_log(state)
    with (state / LOG_NAME).open("rb") as file:
        first_entry = parse(file.readline()) or {}
    if first_entry.get("site"):
        return str(first_entry["site"])
    raise BrokenLog(f"{state / LOG_NAME}: entry 1 is bad: it is missing or unreadable. Restore the log from a backup.")


def _records(path: Path) -> list[Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_REMEDY}.") from None
    except ValueError:
        raise InputError(f"{path} is not text. {_REMEDY}.") from None
    model = parse(text.encode())
    if model and isinstance(model.get("audit"), list):
        check_version(model.get("format", 1), Version.MODEL, path)
        return model["audit"]
    return [parse(line.encode()) for line in text.split("\n") if line.strip()]


def _complete_private_head(record: dict[str, Any], state: Path, path: Path) -> dict[str, Any]:
    """Complete a private run's head, which is only a hash, from the entry that has that hash."""
    entry = next((entry for entry in skim(state, record["hash"]) if entry["hash"] == record["hash"]), None)
    if entry is None:
        verify_chain(state)  # if an entry was altered, this names it
        raise BrokenLog(
            f"{state / LOG_NAME} has no entry with the hash in {path}, so it was cut short or rewritten, or the heads "
            "are another log's. Keep this file as evidence and restore the log from a backup."
        )
    starts = [begin["seq"] for begin in skim_action(state, "begin") if begin["run"] == entry["run"]]
    start = max((seq for seq in starts if seq <= entry["seq"]), default=None)
    return record | {"length": entry["seq"], "round_start": start, "labels": entry["detail"].get("labels")}


def read_anchors(path: Path, state: Path) -> list[Anchor]:
    """Read the heads in `path` of the site that `state` belongs to, in the file's order."""
    site = _site(state)
    anchors = []
    for number, record in enumerate(_records(path), 1):
        if isinstance(record, dict):
            check_version(record.get("format", 1), Version.AUDIT_HEADS, path)
            is_private = record.get("length", 0) is None and isinstance(record.get("hash"), str)
            if is_private:
                if record.get("site") != site:
                    continue
                record = _complete_private_head(record, state, path)
        try:
            anchors.append(msgspec.convert(record, Anchor))
        except msgspec.ValidationError:
            raise InputError(f"{path}: record {number} is not an audit head. {_REMEDY}.") from None
    own = [anchor for anchor in anchors if anchor.site == site]
    if not own:
        raise InputError(f"{path} has no head of site {site}. Give the file of a run that the site took part in.")
    return own


def anchored_entries(reader: LogReader, anchors: Iterable[Anchor]) -> Iterator[Entry]:
    """Yield the reader's entries, checking them against the anchors."""
    expected = defaultdict(set)
    for anchor in anchors:
        expected[anchor.length].add(anchor.hash)
    last_match = 0
    for entry in reader.entries():
        seq = entry["seq"]
        if seq in expected:
            if expected[seq] != {entry["hash"]}:
                raise BrokenLog(
                    f"{reader.path}: entry {seq} does not match its head, so the log was rewritten from somewhere in "
                    f"entries {last_match + 1} to {seq}, or the heads are another log's. Keep this file as "
                    "evidence and restore the log from a backup."
                )
            last_match = seq
        yield entry
    length = max(expected, default=0)
    if reader.head.length < length:
        raise reader.broken(f"it is missing, though the heads count {length} entries, so the log was cut short")


def verify_chain(state: Path, anchors: Iterable[Anchor] = ()) -> None:
    """Read the whole log, and raise BrokenLog at the first entry that is bad or does not match its anchor."""
    for _ in anchored_entries(LogReader(state), anchors):
        pass
