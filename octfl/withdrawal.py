"""`octfl site withdraw`: keeping a patient out of every later run, and erasing what the site derived from them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from octfl.audit.doubts import erase_doubts
from octfl.audit.entries import PATIENT_WITHDRAWN, Draft, Entry
from octfl.audit.identity import IndexRow, editing_index, has_key, recorded_caches, recorded_source, site_key, site_name
from octfl.audit.log import AuditLog
from octfl.audit.withdrawn import Withdrawn, erase_cached, read_withdrawn
from octfl.common.errors import InputError
from octfl.common.text import some
from octfl.data.cache.store import Cache
from octfl.data.pacs.mirror import withdraw_from_mirrors
from octfl.review.database import erase_scans
from octfl.storage.files import write_atomic


@dataclass(frozen=True)
class RunRecord:
    """A run that opened while the site held the patient's scans. `time` is in UTC."""

    run: str
    method: str
    time: str


@dataclass(frozen=True)
class Withdrawal:
    """The result of `withdraw_patient`.

    Attributes:
        scans: How many of the patient's scans any run has known.
        runs: The runs whose models may have learnt from them, earliest first. Those models have not forgotten.
        mirrored_files: How many files were erased from a mirror that `fetch_data` filled.
    """

    scans: int
    runs: list[RunRecord]
    mirrored_files: int = 0


class _History:
    """What the log says of some scans: their pictures, and the runs that held them."""

    def __init__(self, scans: Collection[str]) -> None:
        self.images: set[str] = set()
        self.runs: dict[str, RunRecord] = {}
        self._scans = scans
        self._held: set[str] = set()
        self._opened_runs: set[str] = set()

    def apply(self, entry: Entry) -> None:
        action = entry["action"]
        scan = entry["scan"]
        if action == "import" and scan in self._scans:
            self._held.add(scan)
            self.images.add(entry["image"])
        elif action == "remove":
            self._held.discard(scan)
        elif action == "open" and entry["run"] not in self._opened_runs:
            self._opened_runs.add(entry["run"])
            if self._held:
                self.runs[entry["run"]] = RunRecord(entry["run"], entry["actor"], entry["time"])


def _ids_of(patient: str, index: dict[str, IndexRow], known: Withdrawn, any_case: bool | None) -> set[str]:
    """Find the patient's ids in the index. Ids that differ only in letter case need an answer in `any_case`."""
    ids = {row.patient or row.file for row in index.values()}
    folded_hash = known.any_case_hash(patient)
    alike = {name for name in ids if known.any_case_hash(name) == folded_hash}
    exact = {name for name in alike if known.patient_hash(name) == known.patient_hash(patient)}
    if any_case is None and alike != exact:
        raise InputError(
            f"The site also has scans under {some(sorted(alike - exact))}, which differs from that id only in letter "
            "case. Is it the same patient? If so, add --any-case, and if not, --exact-case. Nobody is withdrawn yet."
        )
    return alike if any_case else exact


def _rows_of(ids: set[str], index: dict[str, IndexRow]) -> dict[str, IndexRow]:
    """Select the index's rows under these patient ids, and copies of their pictures under any other id."""
    pictures = {row.pixels for row in index.values() if (row.patient or row.file) in ids}
    return {scan: row for scan, row in index.items() if row.pixels in pictures}


def _scrub_errors(path: Path, files: Iterable[str]) -> None:
    """Replace the names of these files in a site's log of errors."""
    if not path.exists():
        return
    original = path.read_text(encoding="utf-8")
    scrubbed = original
    for file in sorted(files, key=len, reverse=True):
        scrubbed = scrubbed.replace(file.encode(errors="backslashreplace").decode(), "(withdrawn)")
    if scrubbed != original:
        write_atomic(path, scrubbed)


def _erase(
    state: Path, ids: set[str], rows: dict[str, IndexRow], index: dict[str, IndexRow], history: _History
) -> None:
    """Erase the scans of `rows` from every cache, from the state of the runs that held them, and from the errors."""
    data, _ = recorded_source(state)
    files = {row.file for row in rows.values()}
    other_files = [row.file for scan, row in index.items() if scan not in rows]
    for cache in map(Cache, recorded_caches(state)):
        if data:
            erase_cached(cache, data, history.images, files=files, patients=ids, other_files=other_files)
        else:
            cache.erase(history.images)
    for run in history.runs:  # they hold values for each scan, and none of these runs can resume here
        for path in (state / "runs" / run).glob("round-*.safetensors"):
            path.unlink(missing_ok=True)
    erase_doubts(state, rows)
    _scrub_errors(state / "errors.log", files)


def _erase_mirrored(state: Path, ids: set[str], rows: dict[str, IndexRow], index: dict[str, IndexRow]) -> int:
    """Erase the patient from any mirror of a PACS in the site's data, and count the files."""
    data, _ = recorded_source(state)
    if not data:
        return 0
    other_files = (row.file for scan, row in index.items() if scan not in rows)
    return withdraw_from_mirrors(data, ids, (row.file for row in rows.values()), other_files)


def withdraw_patient(
    state: str | PathLike[str], *, patient: str, by: str, unseen: bool = False, any_case: bool | None = None
) -> Withdrawal:
    """Keep a patient out of every later run, and erase their cached pixels and features and their rows in each index.

    The site remembers them only by keyed hashes, in one entry of its log. Their files stay as they are, except in a
    mirror that `fetch_data` filled, which erases them and never fetches them again. A run that is under way goes on
    without this site. Repeating the call logs nothing more, and finishes an interrupted erasure.

    Args:
        state: The site's state folder.
        patient: Their id, as the data gives it. For a file that has none, its path from the data folder.
        by: The name of the person who records the withdrawal.
        unseen: Accept an id that no run has met. Without it, such an id is taken for a typing error.
        any_case: Whether the id means this patient in any letter case. It must be given if the site has scans under
            an id that differs only in case. Otherwise, scans that arrive under such an id are left out too.
    """
    folder = Path(state)
    if not patient.strip() or not by.strip():
        raise InputError("A withdrawal needs the patient's id and a person's name. Give both --patient and --by.")
    if not has_key(folder):
        raise InputError(
            f"{folder} is no site's state. Give the 'state' of its site.yaml. If that is new, run "
            "'octfl site check' first."
        )
    with editing_index(folder) as index:
        known = replace(read_withdrawn(folder), key=site_key(folder))
        patient_hash = known.patient_hash(patient)
        ids = _ids_of(patient, index, known, any_case)
        rows = _rows_of(ids, index)
        already_withdrawn = known.patients.get(patient_hash)
        if not rows and already_withdrawn is None and not unseen:
            raise InputError(
                f"No run at {folder} has met a patient with that id. Compare it with 'octfl labels export --patients'. "
                "If it is right, add --unseen, and later runs will leave the patient out."
            )
        scans = rows.keys() | (already_withdrawn or set())
        history = _History(scans)
        images = sorted({known.image_hash(row.pixels) for row in rows.values()})
        detail = {"patient": patient_hash, "scans": sorted(rows), "images": images}
        held_in_any_case = known.any_case_hash(patient) in known.any_case
        if any_case is None:
            any_case = held_in_any_case or already_withdrawn is None
        if any_case:
            detail["any_case"] = known.any_case_hash(patient)
        repeated = scans == already_withdrawn and any_case == held_in_any_case
        drafts = [] if repeated else [Draft(PATIENT_WITHDRAWN, by.strip(), "person", detail=detail)]
        AuditLog(folder, site_name(folder), history.apply).append(lambda: drafts)
        ids.add(patient.strip())
        _erase(folder, ids, rows, index, history)
        mirrored_files = _erase_mirrored(folder, ids, rows, index)
        for scan in rows:
            del index[scan]
    erase_scans(folder, scans)
    return Withdrawal(len(scans), list(history.runs.values()), mirrored_files)
