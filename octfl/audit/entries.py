"""One entry of the audit log: its fields, its canonical form and its hash."""

import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from octfl.audit.canonical import canonical, read_if_canonical, schema_mismatch
from octfl.common.errors import InputError
from octfl.storage.versions import Version, check_version

Entry = dict[str, Any]
Policy = Literal["apply", "review", "never"]
FINDINGS = ("edit", "propose", "suspect")
DECISIONS = ("accept", "keep", "relabel", "exclude")
ACCOUNT_ACTIONS = ("account", "sign_in", "sign_in_failed", "sign_out")
PATIENT_WITHDRAWN = "withdraw_patient"
_HASH_PREFIX = b'{"hash":"%s",'
_PREFIX_LENGTH = len(_HASH_PREFIX % (b"0" * 64))


class Head(NamedTuple):
    """A position in the log: the number of entries so far and the hash of the last."""

    length: int = 0
    hash: str = "0" * 64


@dataclass(frozen=True)
class Draft:
    """An entry as its writer gives it. The log adds the sequence number, the time, the site and the hashes."""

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
    """Return the SHA-256 digest in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def hashed_line(draft: Draft, site: str, previous: Head) -> tuple[bytes, Head]:
    """Encode the line that follows `previous`, and give the new head. The line is the hash, then RFC 8785."""
    fields = vars(draft) | {
        "format": Version.AUDIT_LOG,
        "seq": previous.length + 1,
        "prev": previous.hash,
        "site": site,
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }
    try:
        body = canonical(fields)
    except ValueError as error:
        if isinstance(error.__cause__, UnicodeError):
            raise InputError("A name or reason is not valid UTF-8 text, so nothing was logged. Retype it.") from None
        raise
    cause = schema_mismatch(fields)
    if cause:  # once written, such an entry would stop every reader
        raise ValueError(cause)
    head = Head(previous.length + 1, sha256(body))
    return _HASH_PREFIX % head.hash.encode() + body[1:] + b"\n", head


def parse_hashed(line: bytes) -> Entry | None:
    """Parse a line that is just as `hashed_line` writes it, and check its hash.

    Any other line gives None, and needs `parse` and `entry_error`.
    """
    body = b"{" + line[_PREFIX_LENGTH:-1]
    digest = sha256(body)
    if not line.startswith(_HASH_PREFIX % digest.encode()) or not line.endswith(b"\n"):
        return None
    fields = read_if_canonical(body)
    return {"hash": digest, **fields} if fields and fields["format"] == Version.AUDIT_LOG else None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a key is repeated")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys)


def parse(line: bytes) -> Entry | None:
    """Parse a line, or return None if it is not a JSON object with distinct keys."""
    try:
        entry = _DECODER.decode(line.decode())
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def entry_error(entry: Entry, where: object) -> str | None:
    """Say what is wrong with an entry taken alone, if anything. An entry of a newer format is refused."""
    fields = {key: value for key, value in entry.items() if key != "hash"}
    try:
        if sha256(canonical(fields)) != entry.get("hash"):
            return "its content does not match its hash, so it was altered"
    except (ValueError, RecursionError):
        return "it holds a value that the format forbids, so it was altered"
    check_version(entry.get("format", 1), Version.AUDIT_LOG, where)
    cause = schema_mismatch(fields)
    return f"octfl did not write it ({cause})" if cause else None


def chain_error(entry: Entry, previous: Head) -> str | None:
    """Say why a sound entry cannot follow `previous`, or return None if it can."""
    if entry["seq"] != previous.length + 1:
        return f"entry {entry['seq']} stands in its place, so entries were removed, inserted or moved"
    if entry["prev"] != previous.hash:
        return "it does not follow from the entry before it, so one of the two was replaced"
    return None
