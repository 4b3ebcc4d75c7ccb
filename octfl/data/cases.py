"""Grouping scans: into cases, which share one label, and into patient groups, which a split must keep together."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import fold, suggest
from octfl.data.grouping import group_by
from octfl.data.records import Scan, numbered, patient_numbers, slice_order, volume_key

_HEALTHY_NAMES = ("normal", "healthy", "control", "no")
_MAX_SLICES_IN_A_FOLDER = 256


def _is_class_folder(folder: str, scans: list[Scan]) -> bool:
    """Tell whether a folder whose pictures share a label holds a whole class, rather than one eye."""
    if fold(folder.rpartition("/")[2]) == fold(scans[0].label or ""):
        return True
    if len({scan.patient for scan in scans}) > 1:
        return True
    slices_per_visit = Counter((scan.eye, scan.visit) for scan in scans)
    return max(slices_per_visit.values()) > _MAX_SLICES_IN_A_FOLDER


def _class_folders(scans: Sequence[Scan]) -> set[str]:
    pictures = [scan for scan in scans if scan.inherited == "folder" and not scan.volume]
    by_folder = group_by(pictures, lambda scan: scan.folder)
    return {folder for folder, contents in by_folder.items() if _is_class_folder(folder, contents)}


def _case_key(scan: Scan, class_folders: set[str]) -> Hashable | None:
    """Identify the case that the scan shares with others, or return None if it is a case of one."""
    if scan.label is None or not scan.inherited:
        return None
    owner = (scan.label, scan.patient, scan.eye)
    if scan.inherited in ("eye", "patient") and scan.eye and scan.visit:
        return owner, "visit", scan.visit
    if scan.volume:
        return owner, "volume", scan.volume
    if scan.inherited == "folder" and scan.folder in class_folders:
        return None
    return owner, "folder", scan.folder, scan.visit


def case_numbers(scans: Sequence[Scan]) -> np.ndarray:
    """Number each scan's case, shape (N,). A case is the slices that were labelled together: one eye at one visit.

    A scan with a label of its own, or with none, is a case of one. A label for an eye or a patient can cover years, so
    where the visit is unknown, a volume or a folder stands for one visit.
    """
    class_folders = _class_folders(scans)
    return numbered([_case_key(scan, class_folders) or number for number, scan in enumerate(scans)])


def members(cases: np.ndarray) -> list[np.ndarray]:
    """List the scan numbers of each case that has several slices."""
    slices = np.flatnonzero(np.bincount(cases)[cases] > 1)
    if not len(slices):
        return []
    slices = slices[np.argsort(cases[slices], kind="stable")]
    case_starts = np.flatnonzero(np.diff(cases[slices])) + 1
    return np.split(slices, case_starts)


def in_slice_order(scans: Sequence[Scan], numbers: np.ndarray) -> list[int]:
    """Order the `numbers` of one case's scans volume by volume, and within a volume by position."""
    ordered: list[int] = []
    for volume in group_by(numbers.tolist(), lambda number: scans[number].volume).values():
        order = slice_order([scans[number] for number in volume])
        ordered += [volume[index] for index in order]
    return ordered


def patient_groups(scans: list[Scan]) -> np.ndarray:
    """Number the groups of scans that must stay together, shape (N,).

    They are the connected components of a graph that links each scan to its patient, pixels, volume and case.
    """
    from scipy.sparse import coo_matrix  # slow to import
    from scipy.sparse.csgraph import connected_components

    groupings = [
        patient_numbers(scans),
        numbered([scan.pixel_hash for scan in scans]),
        numbered([volume_key(scan) for scan in scans]),
        case_numbers(scans),
    ]
    count = len(scans)
    scan_nodes = np.tile(np.arange(count), len(groupings))
    group_nodes = np.concatenate([numbers + count * block for block, numbers in enumerate(groupings, 1)])
    size = count * (len(groupings) + 1)
    graph = coo_matrix((np.ones(len(scan_nodes)), (scan_nodes, group_nodes)), shape=(size, size))
    _, components = connected_components(graph, directed=False)
    return numbered(components[:count].tolist())


def healthy_class(names: Sequence[str], chosen: str | None = None) -> int | None:
    """Find the number of the class that means no finding: the `chosen` one, or else the first with a healthy name."""
    if chosen is None:
        return next((number for number, name in enumerate(names) if name.casefold() in _HEALTHY_NAMES), None)
    folded = [fold(name) for name in names]
    if fold(chosen) not in folded:
        raise InputError(f"'healthy_class' is '{chosen}', which is not a class of the run. {suggest(chosen, names)}")
    return folded.index(fold(chosen))
