"""Scan ids, which reveal no file name, and the site's private index from ids back to files."""

import hmac
import json
import secrets
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from octfl.audit.log import LOG_NAME, BrokenLog
from octfl.data.records import Scan
from octfl.errors import InputError
from octfl.files import read_mapping, write_json

_KEY_FILE, _INDEX_FILE = "site.json", "index.json"


def site_name(state: Path) -> str:
    """The name of the site that a state folder belongs to."""
    return str(read_mapping(state / _KEY_FILE)["site"])


def _key(state: Path, site: str) -> bytes:
    if not (state / _KEY_FILE).exists():
        if (state / LOG_NAME).exists():
            raise BrokenLog(f"{state / _KEY_FILE} is missing, so the log's scan ids have no key. Restore it.")
        write_json(state / _KEY_FILE, {"site": site, "key": secrets.token_hex(32)}, mode=0o600)
    stored = read_mapping(state / _KEY_FILE)
    if stored["site"] != site:
        raise InputError(f"{state} is the state of site {stored['site']}. Give {site} a folder of its own.")
    return bytes.fromhex(stored["key"])


def scan_id(key: bytes, scan: Scan) -> str:
    """A keyed hash of the scan's DICOM UID, or else its relative path, and its frame."""
    source = ["uid", scan.uid] if scan.uid else ["path", unicodedata.normalize("NFC", scan.file)]
    return hmac.digest(key, json.dumps([*source, scan.frame]).encode(), "sha256").hex()[:32]


def read_index(state: Path) -> dict[str, list]:
    """The file, frame and patient of every scan id that the site has used."""
    return read_mapping(state / _INDEX_FILE)["scans"]


def register(state: Path, site: str, scans: Sequence[Scan]) -> list[str]:
    """The ids of `scans`, which are added to the index. Sets up the state folder on first use."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(state / "index.lock"):
        key = _key(state, site)
        ids = [scan_id(key, scan) for scan in scans]
        known = read_index(state) if (state / _INDEX_FILE).exists() else {}
        index = known | {i: [scan.file, scan.frame, scan.patient] for i, scan in zip(ids, scans, strict=True)}
        if index != known:
            write_json(state / _INDEX_FILE, {"scans": index}, mode=0o600)
    return ids
