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
from typing import Any, NamedTuple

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

INDEX_FILE = "index.json"
_KEY_FILE = "site.json"
_SOURCE_FILE = "data.json"
_PIXEL_HASH_DIGITS = 16


class IndexRow(NamedTuple):
    """What the index holds about a scan id, as of the latest run that had the scan.

    Attributes:
        pixels: The first 16 digits of the pixel hash.
        path_id: The `scan_id` of the scan's present path. It differs from the scan's id once the file has moved.
    """

    file: str
    frame: int
    patient: str | None
    pixels: str
    path_id: str
    eye: str | None = None
    visit: str | None = None
    device: str | None = None

    @property
    def place(self) -> tuple[str, int]:
        """The scan's file and frame."""
        return self.file, self.frame


Index = dict[str, IndexRow]
Cases = dict[str, list[str]]
"""The scan ids of each case of several slices, in slice order. The first is also the case's id."""


def site_name(state: Path) -> str:
    """Read the name of the site that a state folder belongs to."""
    return str(read_mapping(state / _KEY_FILE, Version.SITE_KEY)["site"])


def claim_state(state: Path, site: str) -> None:
    """Give a new state folder its key and an empty index, or refuse one that is another site's."""
    with FileLock(state / "index.lock"):
        _read_or_create_key(state, site)
        if not has_index(state) and not (state / LOG_NAME).exists():
            _write_index(state, {}, {})


def has_key(state: Path) -> bool:
    """Tell whether a run or `claim_state` has set up the folder."""
    return (state / _KEY_FILE).is_file()


def site_key(state: Path) -> bytes:
    """Read the key behind the site's scan ids."""
    return _read_or_create_key(state, site_name(state))


def _read_or_create_key(state: Path, site: str) -> bytes:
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


def has_index(state: Path) -> bool:
    """Tell whether the folder has an index. An auditor's copy of the log has none."""
    return (state / INDEX_FILE).exists()


def _read_index_file(state: Path) -> tuple[Index, Cases]:
    stored = read_mapping(state / INDEX_FILE, Version.SCAN_INDEX)
    return {scan: IndexRow(*row) for scan, row in stored["scans"].items()}, stored.get("cases", {})


def _write_index(state: Path, index: Index, cases: Cases) -> None:
    content: dict[str, Any] = {"scans": index}
    if cases:
        content["cases"] = cases
    write_json(state / INDEX_FILE, content, Version.SCAN_INDEX, mode=0o600)


def read_index(state: Path) -> Index:
    """Read the row of each scan id."""
    index, _ = _read_index_file(state)
    return index


def read_cases(state: Path) -> Cases:
    """Read the latest run's cases."""
    return read_mapping(state / INDEX_FILE, Version.SCAN_INDEX).get("cases", {})


def case_ids(scans: Sequence[Scan], ids: Sequence[str]) -> Cases:
    """List the cases of `scans`, which have those `ids`."""
    cases = {}
    for numbers in members(case_numbers(scans)):
        slices = [ids[i] for i in in_slice_order(scans, numbers)]
        cases[slices[0]] = slices
    return cases


def _follow_moves(ids: list[str | None], rows: Sequence[IndexRow], known: Index, *, by_name: bool) -> None:
    """Fill in the id of each moved scan: the only new one that has the pixels of just one scan that has gone."""

    def signature(row: IndexRow) -> tuple[str, str]:
        return row.pixels, row.file.rpartition("/")[2] if by_name else ""

    arrived = defaultdict(list)
    for number, row in enumerate(rows):
        if ids[number] is None:
            arrived[signature(row)].append(number)
    gone = defaultdict(list)
    for old_id in known.keys() - ids:
        gone[signature(known[old_id])].append(old_id)
    for key, numbers in arrived.items():
        if len(numbers) == len(gone[key]) == 1:
            ids[numbers[0]] = gone[key][0]


def _identify(rows: Sequence[IndexRow], known: Index) -> list[str]:
    """Give each scan the id of the path where it was first seen, unless a scan that moved away took that along.

    Pixels outrank paths, since files can take each other's names. A path alone counts only for a changed picture
    of the same patient.
    """
    unchanged = {(row.path_id, row.pixels): old_id for old_id, row in known.items()}
    ids = [unchanged.get((row.path_id, row.pixels)) for row in rows]
    if known and None in ids:
        _follow_moves(ids, rows, known, by_name=True)
        _follow_moves(ids, rows, known, by_name=False)
        taken = set(ids)
        by_path = {(row.path_id, row.patient): old_id for old_id, row in known.items() if old_id not in taken}
        ids = [found or by_path.get((row.path_id, row.patient)) for found, row in zip(ids, rows, strict=True)]

    def new_id(row: IndexRow) -> str:
        return secrets.token_hex(16) if row.path_id in known else row.path_id

    return [found or new_id(row) for found, row in zip(ids, rows, strict=True)]


def _index_rows(key: bytes, scans: Sequence[Scan]) -> list[IndexRow]:
    def row(scan: Scan) -> IndexRow:
        pixels = scan.pixel_hash[:_PIXEL_HASH_DIGITS]
        path_id = scan_id(key, scan)
        return IndexRow(scan.file, scan.frame, scan.patient, pixels, path_id, scan.eye, scan.visit, scan.device)

    return list(map(row, scans))


def identify(state: Path, scans: Sequence[Scan]) -> list[str]:
    """Find the ids that the next run would give `scans`, without changing the index."""
    return _identify(_index_rows(site_key(state), scans), read_index(state))


def patients_changed(state: Path, scans: Sequence[Scan]) -> bool:
    """Tell whether the scans are now grouped into other patients than in the index. Renaming does not count."""
    if not has_index(state):
        return False
    before = {row.place: row.patient or row.file for row in read_index(state).values()}
    indexed = [scan for scan in scans if (scan.file, scan.frame) in before]
    pairs = {(before[scan.file, scan.frame], scan.patient or scan.file) for scan in indexed}
    one_to_one = len(pairs) == len({old for old, _ in pairs}) == len({new for _, new in pairs})
    return not one_to_one


def register(state: Path, site: str, scans: Sequence[Scan]) -> list[str]:
    """Add `scans` to the index and return their ids. The first call sets up the state folder."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(state / "index.lock"):
        key = _read_or_create_key(state, site)
        known, known_cases = _read_index_file(state) if has_index(state) else ({}, {})
        rows = _index_rows(key, scans)
        ids = _identify(rows, known)
        index = known | dict(zip(ids, rows, strict=True))
        cases = case_ids(scans, ids)
        if index != known or cases != known_cases:
            _write_index(state, index, cases)
    return ids


@contextmanager
def editing_index(state: Path) -> Iterator[Index]:
    """Lock and yield the index, then store the rows that are left. A case that has lost a row is dropped."""
    with FileLock(state / "index.lock"):
        index, cases = _read_index_file(state)
        yield index
        _write_index(state, index, {case: slices for case, slices in cases.items() if index.keys() >= set(slices)})


def _read_source(state: Path) -> dict[str, Any]:
    path = state / _SOURCE_FILE
    return read_mapping(path, Version.DATA_SOURCE) if path.exists() else {}


def recorded_caches(state: Path) -> list[Path]:
    """List the caches that can hold the site's scans. Where no job recorded one, a simulation used the user's."""
    recorded = _read_source(state).get("caches") or [user_cache()]
    return [folder for folder in {state / "cache", *map(Path, recorded)} if folder.is_dir()]


def record_source(state: Path, inventory: Inventory, cache: Path | None = None) -> None:
    """Note where the scans are and how they are cropped, so that the review page can show them as a run saw them.

    Every `cache` is remembered too, so that a withdrawal finds it.
    """
    caches = set(_read_source(state).get("caches", []))
    if cache:
        caches.add(str(cache.absolute()))
    source = {
        "folder": str(inventory.folder.absolute()),
        "crop": asdict(inventory.crop) if inventory.crop else None,
        "caches": sorted(caches),
        "reading": inventory.options,
    }
    write_json(state / _SOURCE_FILE, source, Version.DATA_SOURCE)


def record_data_folder(state: Path, folder: Path) -> None:
    """Note that the site's scans have moved to `folder`."""
    write_json(state / _SOURCE_FILE, _read_source(state) | {"folder": str(folder.absolute())}, Version.DATA_SOURCE)


def recorded_reading(state: Path) -> Reading:
    """Read the reading options of the latest job."""
    return validated(Reading, _read_source(state)["reading"], state / _SOURCE_FILE)


def can_read_again(state: Path) -> bool:
    """Tell whether the latest job's data folder is still there, and all its reading options are on record."""
    source = _read_source(state)
    return bool(source) and not source.get("reading_is_partial") and Path(source["folder"]).is_dir()


def recorded_source(state: Path) -> tuple[Path | None, Crop | None]:
    """Read the data folder and the crop of the latest job, if there was one."""
    source = _read_source(state)
    if not source:
        return None, None
    crop = Crop(**source["crop"]) if source.get("crop") else None
    return Path(source["folder"]), crop
