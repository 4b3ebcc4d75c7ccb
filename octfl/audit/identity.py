"""Scan ids, which reveal no file name, and the site's private index from ids back to files."""

import hmac
import json
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from octfl.audit.log import LOG_NAME, BrokenLog
from octfl.common.errors import InputError
from octfl.data.cache.store import user_cache
from octfl.data.cases import case_numbers, in_slice_order, members
from octfl.data.options import Reading
from octfl.data.readers.frame import Crop
from octfl.data.records import Inventory, Scan
from octfl.storage.files import read_mapping, write_json
from octfl.storage.validation import validated
from octfl.storage.versions import Version

_KEY_FILE, _INDEX_FILE, _SOURCE_FILE = "site.json", "index.json", "data.json"


def site_name(state: Path) -> str:
    """Read the name of the site that a state folder belongs to."""
    return str(read_mapping(state / _KEY_FILE, Version.SITE_KEY)["site"])


def claim_state(state: Path, site: str) -> None:
    """Give a new state folder its key and an empty index, or refuse one that is another site's."""
    with FileLock(state / "index.lock"):
        _key(state, site)
        if not (state / _INDEX_FILE).exists() and not (state / LOG_NAME).exists():
            write_json(state / _INDEX_FILE, {"scans": {}}, Version.SCAN_INDEX, mode=0o600)


def has_key(state: Path) -> bool:
    """Tell whether a run or `claim_state` has set up the folder."""
    return (state / _KEY_FILE).is_file()


def site_key(state: Path) -> bytes:
    """Read the key behind the site's scan ids."""
    return _key(state, site_name(state))


def _key(state: Path, site: str) -> bytes:
    if not (state / _KEY_FILE).exists():
        if (state / LOG_NAME).exists():
            raise BrokenLog(f"{state / _KEY_FILE} is missing, so the log's scan ids have no key. Restore it.")
        write_json(state / _KEY_FILE, {"site": site, "key": secrets.token_hex(32)}, Version.SITE_KEY, mode=0o600)
    stored = read_mapping(state / _KEY_FILE, Version.SITE_KEY)
    if stored["site"] != site:
        raise InputError(f"{state} is the state of site {stored['site']}. Give {site} a folder of its own.")
    return bytes.fromhex(stored["key"])


def scan_id(key: bytes, scan: Scan) -> str:
    """Compute a keyed hash of the scan's DICOM UID, or else its relative path, and its frame."""
    source = ["uid", scan.uid] if scan.uid else ["path", unicodedata.normalize("NFC", scan.file)]
    return hmac.digest(key, json.dumps([*source, scan.frame]).encode(), "sha256").hex()[:32]


def read_index(state: Path) -> dict[str, list]:
    """Read each scan id's latest file, frame and patient, then the two fields that `register` uses."""
    return read_mapping(state / _INDEX_FILE, Version.SCAN_INDEX)["scans"]


def read_cases(state: Path) -> dict[str, list[str]]:
    """Read the scan ids of each of the latest run's cases of several slices, in order. The first is the case's id."""
    return read_mapping(state / _INDEX_FILE, Version.SCAN_INDEX).get("cases", {})


def case_ids(scans: Sequence[Scan], ids: Sequence[str]) -> dict[str, list[str]]:
    """List the cases of `scans`, which have those `ids`, as `read_cases` does."""
    cases = ([ids[i] for i in in_slice_order(scans, numbers)] for numbers in members(case_numbers(scans)))
    return {slices[0]: slices for slices in cases}


def _follow_moves(ids: list[str | None], scans: Sequence[Scan], known: dict[str, list]) -> None:
    """Give a scan at a new path the id of one that has gone, if pixels, or pixels and name, pair only those two."""
    for by_name in (True, False):
        taken = set(ids)
        pairs: dict[tuple[str, str], tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
        for number, scan in enumerate(scans):
            if ids[number] is None:
                pairs[scan.pixel_hash[:16], scan.file.rpartition("/")[2] * by_name][0].append(number)
        for old, (file, _, _, pixels, _) in known.items():
            if old not in taken:
                pairs[pixels, file.rpartition("/")[2] * by_name][1].append(old)
        for arrived, gone in pairs.values():
            if len(arrived) == len(gone) == 1:
                ids[arrived[0]] = gone[0]


def _identify(path_ids: list[str], scans: Sequence[Scan], known: dict[str, list]) -> list[str]:
    """Give each scan the id of the path where it was first seen, unless a scan that moved away took that along.

    Pixels outrank paths, since files can take each other's names. A path alone counts only for a changed picture.
    """
    unmoved = {(entry[4], entry[3]): old for old, entry in known.items()}
    ids = [unmoved.get((path_id, scan.pixel_hash[:16])) for path_id, scan in zip(path_ids, scans, strict=True)]
    if known and None in ids:
        _follow_moves(ids, scans, known)
        taken = set(ids)
        by_path_id = {entry[4]: old for old, entry in known.items() if old not in taken}
        ids = [i or by_path_id.get(path_id) for i, path_id in zip(ids, path_ids, strict=True)]
    return [i or (secrets.token_hex(16) if own in known else own) for i, own in zip(ids, path_ids, strict=True)]


def regrouped(state: Path, scans: Sequence[Scan]) -> bool:
    """Tell whether the scans now fall into other patients than the index has them in. New names alone do not count."""
    rows = read_index(state).values() if (state / _INDEX_FILE).exists() else ()
    before = {(file, frame): patient for file, frame, patient, *_ in rows}
    pairs = {(before[s.file, s.frame] or s.file, s.patient or s.file) for s in scans if (s.file, s.frame) in before}
    return not len(pairs) == len({old for old, _ in pairs}) == len({new for _, new in pairs})


def register(state: Path, site: str, scans: Sequence[Scan]) -> list[str]:
    """Add `scans` to the index and return their ids. The first call sets up the state folder."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(state / "index.lock"):
        key = _key(state, site)
        path_ids = [scan_id(key, scan) for scan in scans]
        stored = read_mapping(state / _INDEX_FILE, Version.SCAN_INDEX) if (state / _INDEX_FILE).exists() else {}
        known = stored.get("scans", {})
        ids = _identify(path_ids, scans, known)
        index = known | {
            i: [scan.file, scan.frame, scan.patient, scan.pixel_hash[:16], path_id]
            for i, scan, path_id in zip(ids, scans, path_ids, strict=True)
        }
        cases = case_ids(scans, ids)
        if index != known or cases != stored.get("cases", {}):
            content = {"scans": index} | ({"cases": cases} if cases else {})
            write_json(state / _INDEX_FILE, content, Version.SCAN_INDEX, mode=0o600)
    return ids


@contextmanager
def editing_index(state: Path) -> Iterator[dict[str, list]]:
    """Give the index's rows, with no other writer at work, and store those that are left. A case needs all its rows."""
    with FileLock(state / "index.lock"):
        yield (rows := read_index(state))
        cases = {case: slices for case, slices in read_cases(state).items() if rows.keys() >= set(slices)}
        content = {"scans": rows} | ({"cases": cases} if cases else {})
        write_json(state / _INDEX_FILE, content, Version.SCAN_INDEX, mode=0o600)


def recorded_caches(state: Path) -> list[Path]:
    """List the caches that can hold the site's scans. Where no job recorded one, a simulation used the user's."""
    path = state / _SOURCE_FILE
    recorded = read_mapping(path, Version.DATA_SOURCE).get("caches") if path.exists() else None
    return [folder for folder in {state / "cache", *map(Path, recorded or [user_cache()])} if folder.is_dir()]


def record_source(state: Path, inventory: Inventory, cache: Path | None = None) -> None:
    """Note where the scans are and how they are cropped, so that the review page can show them as a run saw them.

    Every `cache` is remembered too, so that a withdrawal finds it.
    """
    path = state / _SOURCE_FILE
    earlier = read_mapping(path, Version.DATA_SOURCE).get("caches", []) if path.exists() else []
    caches = sorted({*earlier, *([str(cache.absolute())] if cache else [])})
    crop = inventory.crop and asdict(inventory.crop)
    source = {"folder": str(inventory.folder.absolute()), "crop": crop, "caches": caches, "reading": inventory.options}
    write_json(path, source, Version.DATA_SOURCE)


def recorded_reading(state: Path) -> Reading:
    """Read the reading options of the latest job. Release 0.1.0 recorded only the crop."""
    source = read_mapping(path := state / _SOURCE_FILE, Version.DATA_SOURCE)
    return validated(Reading, source.get("reading", {"crop": source.get("crop")}), path)


def recorded_source(state: Path) -> tuple[Path | None, Crop | None]:
    """Read the data folder and the crop of the latest job, if there was one."""
    if not (state / _SOURCE_FILE).exists():
        return None, None
    source = read_mapping(state / _SOURCE_FILE, Version.DATA_SOURCE)
    return Path(source["folder"]), Crop(**source["crop"]) if source.get("crop") else None
