"""Cases: the slices that got their label together, as one volume or as one eye at one visit."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import fold, suggest
from octfl.data.records import Scan, numbered, slice_order

_HEALTHY = ("normal", "healthy", "control", "no")
_MOST_LOOSE_SLICES = 256


def _folder(scan: Scan) -> str:
    return scan.file.rpartition("/")[0]


def _class_folders(scans: Sequence[Scan]) -> set[str]:
    """Of the folders whose pictures a table labels together, those that hold a class and not an eye."""
    held = defaultdict(list)
    for scan in scans:
        if scan.inherited == "folder" and not scan.volume:
            held[_folder(scan)].append(scan)
    return {
        folder
        for folder, own in held.items()
        if fold(folder.rpartition("/")[2]) == fold(own[0].label or "")
        or len({scan.patient for scan in own}) > 1
        or max(Counter((scan.eye, scan.visit) for scan in own).values()) > _MOST_LOOSE_SLICES
    }


def case_numbers(scans: Sequence[Scan]) -> np.ndarray:
    """Number each scan's case, shape (N,). A scan with a label of its own, or with none, is a case of one.

    A label for an eye or a patient can cover years. Where the visit is unknown, a volume or a folder stands for one.
    """
    class_folders = _class_folders(scans)

    def key(number: int, scan: Scan) -> object:
        if scan.label is None or not scan.inherited:
            return number
        whose = (scan.label, scan.patient, scan.eye)
        if scan.inherited in ("eye", "patient") and scan.eye and scan.visit:
            return *whose, "visit", scan.visit
        if scan.volume:
            return *whose, "volume", scan.volume
        if scan.inherited == "folder" and _folder(scan) in class_folders:
            return number
        return *whose, "folder", _folder(scan), scan.visit

    return numbered([key(number, scan) for number, scan in enumerate(scans)])


def members(cases: np.ndarray) -> list[np.ndarray]:
    """The scan numbers of each case that has several slices."""
    several = np.flatnonzero(np.bincount(cases)[cases] > 1)
    order = several[np.argsort(cases[several], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(cases[order])) + 1) if len(order) else []


def in_slice_order(scans: Sequence[Scan], numbers: np.ndarray) -> list[int]:
    """The `numbers` of one case's scans, volume by volume, and in each across the eye."""
    volumes = defaultdict(list)
    for number in numbers.tolist():
        volumes[scans[number].volume].append(number)
    return [own[i] for own in volumes.values() for i in slice_order([scans[number] for number in own])]


def healthy_class(names: Sequence[str], chosen: str | None = None) -> int | None:
    """The number of the class that means no finding: the `chosen` one, or else the first whose name says so."""
    if chosen is None:
        return next((c for c, name in enumerate(names) if name.casefold() in _HEALTHY), None)
    if fold(chosen) not in (folded := [fold(name) for name in names]):
        raise InputError(f"'healthy_class' is '{chosen}', which is not a class of the run. {suggest(chosen, names)}")
    return folded.index(fold(chosen))
