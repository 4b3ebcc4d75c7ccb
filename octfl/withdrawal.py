"""`octfl site withdraw`: keeping a patient out of every later run, and erasing what the site derived from them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from octfl.audit.entries import PATIENT_WITHDRAWN, Draft, Entry
from octfl.audit.identity import editing_index, has_key, recorded_caches, recorded_source, site_key, site_name
from octfl.audit.log import AuditLog
from octfl.audit.withdrawn import Withdrawn, erase_cached, read_withdrawn
from octfl.common.errors import InputError
from octfl.data.cache.store import Cache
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
    """

    scans: int
    runs: list[RunRecord]


class _History:
    """What the log says of some scans: their pictures, and the runs that held them."""

    def __init__(self, scans: Collection[str]) -> None:
        self.images: set[str] = set()
        self.runs: dict[str, RunRecord] = {}
        self._scans, self._held, self._opened = scans, set[str](), set[str]()

    def apply(self, entry: Entry) -> None:
        action, scan = entry["action"], entry["scan"]
        if action == "import" and scan in self._scans:
            self._held.add(scan)
            self.images.add(entry["image"])
        elif action == "remove":
            self._held.discard(scan)
        elif action == "open" and entry["run"] not in self._opened:
            self._opened.add(entry["run"])
            if self._held:
                self.runs[entry["run"]] = RunRecord(entry["run"], entry["actor"], entry["time"])


def _rows_of(patient: str, index: dict[str, list], known: Withdrawn) -> dict[str, list]:
    """Select the index's rows of the patient with that hash, and copies of their pictures under any other id."""
    hashes = {name: known.patient_hash(name) for name in {row[2] or row[0] for row in index.values()}}
    pictures = {pixels for file, _, name, pixels, _ in index.values() if hashes[name or file] == patient}
    return {scan: row for scan, row in index.items() if row[3] in pictures}


def _scrub_errors(path: Path, files: Iterable[str]) -> None:
    if path.exists():
        text = before = path.read_text(encoding="utf-8")
        for file in sorted(files, key=len, reverse=True):
            text = text.replace(file.encode(errors="backslashreplace").decode(), "(withdrawn)")
        if text != before:
            write_atomic(path, text)


def _erase(state: Path, patient: str, rows: dict[str, list], index: dict[str, list], history: _History) -> None:
    data, files = recorded_source(state)[0], {row[0] for row in rows.values()}
    others = [row[0] for scan, row in index.items() if scan not in rows]
    for cache in map(Cache, recorded_caches(state)):
        if data:
            erase_cached(cache, data, history.images, files=files, patients=[patient.strip()], others=others)
        else:
            cache.erase(history.images)
    for run in history.runs:  # they hold values for each scan, and none of these runs can resume here
        for path in (state / "runs" / run).glob("round-*.safetensors"):
            path.unlink(missing_ok=True)
    _scrub_errors(state / "errors.log", files)


def withdraw_patient(state: str | PathLike[str], *, patient: str, by: str, unseen: bool = False) -> Withdrawal:
    """Keep a patient out of every later run, and erase their cached pixels and features and their rows in each index.

    The site remembers them only by keyed hashes, in one entry of its log. Their files stay as they are. A run that is
    under way goes on without this site. Repeating the call logs nothing more, and finishes an interrupted erasure.

    Args:
        state: The site's state folder.
        patient: Their id, as the data gives it. For a file that has none, its path from the data folder.
        by: The name of the person who records the withdrawal.
        unseen: Accept an id that no run has met. Without it, such an id is taken for a slip.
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
        hashed = known.patient_hash(patient)
        rows, earlier = _rows_of(hashed, index, known), known.patients.get(hashed)
        if not rows and earlier is None and not unseen:
            raise InputError(
                f"No run at {folder} has met a patient with that id. Compare it with 'octfl labels export --patients'. "
                "If it is right, add --unseen, and later runs will leave the patient out."
            )
        scans = rows.keys() | (earlier or set())
        history = _History(scans)
        images = sorted({known.image_hash(row[3]) for row in rows.values()})
        draft = Draft(
            PATIENT_WITHDRAWN, by.strip(), "person", detail={"patient": hashed, "scans": sorted(rows), "images": images}
        )
        AuditLog(folder, site_name(folder), history.apply).append(lambda: [] if scans == earlier else [draft])
        _erase(folder, patient, rows, index, history)
        for scan in rows:
            del index[scan]
    erase_scans(folder, scans)
    return Withdrawal(len(scans), list(history.runs.values()))
