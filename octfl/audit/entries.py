"""One entry of the audit log: its fields, its canonical form and its hash."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import rfc8785

from octfl.files import FORMAT

Entry = dict[str, Any]
Policy = Literal["apply", "review", "never"]
FINDINGS = ("edit", "propose", "suspect")
DECISIONS = ("accept", "keep", "relabel", "exclude")


class Head(NamedTuple):
    """A position in the log: the number of entries so far and the hash of the last."""

    length: int = 0
    hash: str = "0" * 64


@dataclass(frozen=True)
class Draft:
    """What a writer says. The log adds the sequence number, the time, the site and the hashes."""

    action: str
    actor: str = "octfl"
    actor_type: Literal["system", "method", "person"] = "system"
    run: str | None = None
    round: int | None = None
    scan: str | None = None
    image: str | None = None
    old: str | None = None
    new: str | None = None
    reason: str | None = None
    scores: dict[str, float] | None = None
    model: str | None = None
    detail: dict[str, Any] = field(default_factory=dict)


def sha256(content: bytes) -> str:
    """The digest, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def digest(value: Any) -> str:
    """SHA-256 of a value's RFC 8785 form."""
    return sha256(rfc8785.dumps(value))


def _readable_again(value: Any) -> Any:
    """RFC 8785 prints a float like 1e18 as an integer that it forbids when read back. Such numbers become text."""
    if isinstance(value, dict):
        return {key: _readable_again(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_readable_again(item) for item in value]
    return repr(value) if isinstance(value, int | float) and 2**53 <= abs(value) < math.inf else value


def seal(draft: Draft, site: str, previous: Head) -> tuple[bytes, Head]:
    """The line that follows `previous`, and the new head. The line is the hash, then the rest in RFC 8785."""
    unsealed = rfc8785.dumps(
        _readable_again(vars(draft))
        | {
            "format": FORMAT,
            "seq": previous.length + 1,
            "prev": previous.hash,
            "site": site,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }
    )
    head = Head(previous.length + 1, sha256(unsealed))
    return b'{"hash":"%s",%s\n' % (head.hash.encode(), unsealed[1:]), head


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a key is repeated")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_no_repeats)


def parse(line: bytes) -> Entry | None:
    """The object on a line, or None if the line is not a JSON object with distinct keys."""
    try:
        entry = _DECODER.decode(line.decode())
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def fault(entry: Entry, previous: Head) -> str | None:
    """Why `entry` cannot follow `previous`, or None if it can."""
    try:
        if digest({key: value for key, value in entry.items() if key != "hash"}) != entry.get("hash"):
            return "its content does not match its hash, so it was altered"
    except rfc8785.CanonicalizationError:
        return "it holds a value that the format forbids, so it was altered"
    if entry.get("seq") != previous.length + 1:
        return f"entry {entry.get('seq')} stands in its place, so entries were removed, inserted or moved"
    if entry.get("prev") != previous.hash:
        return "it does not follow from the entry before it, so one of the two was replaced"
    return None
