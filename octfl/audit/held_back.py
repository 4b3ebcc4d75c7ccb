"""The records of a site's locked test set, in `STATE/held-back/`: each patient's side, now and in each run."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from octfl.audit.entries import Entry
from octfl.audit.identity import read_cases, read_index, site_key, site_name
from octfl.audit.ledger import replay
from octfl.audit.log import LOG_NAME, read_log, skim_action
from octfl.audit.withdrawn import read_withdrawn
from octfl.common.errors import InputError
from octfl.data.cases import patient_groups
from octfl.data.records import Scan
from octfl.storage.files import read_mapping, write_json
from octfl.storage.migrations.held_back import drawn_by_release, in_order_of_release, volumes_of_release
from octfl.storage.versions import Version

FOLDER = "held-back"
LOCK_FILE = f"{FOLDER}/site.json"
HELD_BACK = "held_back"
"""The key, in the detail of a run's opening entry, of the number of scans that it holds back."""


@dataclass
class Sides:
    """The patients who are held back, and those who are for training, by their `Fingerprints`.

    Attributes:
        share: The share of patients that `holdback` has asked for.
        scans: In a run's record, the ids of the held-back scans.
    """

    held_back: set[str] = field(default_factory=set)
    training: set[str] = field(default_factory=set)
    share: float = 0
    scans: set[str] = field(default_factory=set)


class Fingerprints:
    """Keyed hashes of some scans' pictures and patient ids, which stay the same when files are renamed or added.

    Attributes:
        groups: Shape (N,). Each scan's patient group.
    """

    def __init__(self, state: Path, scans: Sequence[Scan]) -> None:
        key = site_key(state)

        def keyed(text: str) -> str:
            return hmac.digest(key, text.encode(errors="backslashreplace"), "sha256").hex()[:16]

        patients = {patient: keyed(f"patient {patient}") for patient in {scan.patient for scan in scans} if patient}
        self._pictures = [keyed(f"picture {scan.pixel_hash}") for scan in scans]
        self._patients = [patients.get(scan.patient or "") for scan in scans]
        self.groups = patient_groups(list(scans))

    def of(self, chosen: np.ndarray) -> set[str]:
        """Collect the fingerprints of the scans in a mask."""
        return {*compress(self._pictures, chosen), *filter(None, compress(self._patients, chosen))}

    def whole_patients(self, chosen: np.ndarray) -> np.ndarray:
        """Widen a mask to all the scans of its patients."""
        return np.isin(self.groups, self.groups[chosen])

    def among(self, known: set[str]) -> np.ndarray:
        """Mark all the scans of each patient of whom a picture or the id is `known`."""
        pairs = zip(self._pictures, self._patients, strict=True)
        return self.whole_patients(np.array([picture in known or patient in known for picture, patient in pairs]))

    def sides(self, held_back: np.ndarray, ids: Sequence[str], share: float) -> Sides:
        """Make the record of a run that holds back a mask of the scans, which have these `ids`."""
        return Sides(self.of(held_back), self.of(~held_back), share, set(compress(ids, held_back)))


def _path(state: Path, run: str | None) -> Path:
    return state / FOLDER / "runs" / f"{run}.json" if run else state / LOCK_FILE


def _read(path: Path) -> Sides:
    stored = read_mapping(path, Version.HELD_BACK)
    return Sides(set(stored["held_back"]), set(stored["training"]), stored["share"], set(stored["scans"]))


def write_sides(state: Path, run: str | None, sides: Sides) -> None:
    """Store a run's record, or without a run, the site's lock."""
    content = {name: sorted(value) if isinstance(value, set) else value for name, value in vars(sides).items()}
    write_json(_path(state, run), content, Version.HELD_BACK, mode=0o600)


def first_openings(state: Path) -> dict[str, Entry]:
    """Find each run's first opening entry, oldest first."""
    openings: dict[str, Entry] = {}
    if (state / LOG_NAME).exists():
        for entry in skim_action(state, "open"):
            openings.setdefault(entry["run"], entry)
    return openings


def _share_of(opening: Entry) -> float:
    return float(opening["detail"].get("settings", {}).get("holdback", 0))


def _rebuilt(state: Path, run: str, opening: Entry) -> Sides:
    """Work out the record of a run that stored none, by drawing its held-back patients again."""
    sources = replay(read_log(state), run).sources
    index = read_index(state)
    withdrawn = {scan: patient for patient, scans in read_withdrawn(state).patients.items() for scan in scans}
    places = {scan: index[scan].place if scan in index else None for scan in sources}
    ids = in_order_of_release(state / "runs" / run, places)
    volumes = volumes_of_release(places, read_cases(state))
    scans = [
        Scan(
            file=scan,
            frame=1,
            pixel_hash=sources[scan].image,
            patient=index[scan].patient if scan in index else withdrawn.get(scan),
            volume=volumes.get(scan),
        )
        for scan in ids
    ]
    fingerprints = Fingerprints(state, scans)
    share = _share_of(opening)
    seed = opening["detail"].get("settings", {}).get("seed", 0)
    return fingerprints.sides(drawn_by_release(fingerprints.groups, share, seed, site_name(state)), ids, share)


def run_sides(state: Path, run: str) -> Sides | None:
    """Read a run's record. Returns None if the site took no part in the run."""
    opening = first_openings(state).get(run)
    path = _path(state, run)
    if path.exists():
        return _read(path)
    if opening is None:
        return None
    if HELD_BACK in opening["detail"]:
        raise InputError(f"{path} is missing, and only it tells which patients the run held back. Restore it.")
    return _rebuilt(state, run, opening)


def locked_sides(state: Path) -> Sides:
    """Read the site's lock. If no run has recorded its sides yet, it is the draw of the last run with `holdback`."""
    if _path(state, None).exists():
        return _read(_path(state, None))
    if not (state / FOLDER).exists():
        for run, opening in reversed(first_openings(state).items()):
            if _share_of(opening) and HELD_BACK not in opening["detail"]:
                rebuilt = _rebuilt(state, run, opening)
                return Sides(rebuilt.held_back, rebuilt.training, rebuilt.share)
    return Sides()


def newest_run(state: Path) -> str | None:
    """Find the run that began last, of any method. Its record has the site's test set as it is now."""
    return next(reversed(first_openings(state)), None)


def held_back_scans(state: Path, run: str | None = None) -> set[str]:
    """Find the ids of the scans that a run held back, by default the newest."""
    run = run or newest_run(state)
    opening = first_openings(state).get(run or "")
    if opening is None or not opening["detail"].get(HELD_BACK, _share_of(opening)):
        return set()
    sides = run_sides(state, opening["run"])
    return sides.scans if sides else set()


def trained_on(state: Path, scans: Sequence[Scan], run: str) -> np.ndarray | None:
    """Mark the `scans` whose patients a run had for training, or return None if the site took no part in it."""
    sides = run_sides(state, run)
    return Fingerprints(state, scans).among(sides.training) if sides else None
