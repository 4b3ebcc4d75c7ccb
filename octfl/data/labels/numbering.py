"""Telling apart patients who have one id, because several issuers or folders each number their own."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations, islice

from octfl.common.text import counted, fold, natural, some
from octfl.data.grouping import distinct, group_by
from octfl.data.labels.folders import could_be_class
from octfl.data.labels.vocabulary import is_diagnosis
from octfl.data.readers.frame import Metadata
from octfl.data.readers.identifiers import with_issuer
from octfl.data.records import Inventory, Scan

_MAX_GROUPS_COMPARED = 50
_MAX_LEVEL = 4


def rename_patient(scan: Scan, patient: str) -> None:
    """Give a scan another patient id. A withdrawal under the former one still holds."""
    if scan.patient and scan.patient != patient:
        scan.other_ids += (scan.patient,)
    scan.patient = patient


def separate_issuers(inventory: Inventory, metadata: Mapping[tuple[str, int], Metadata]) -> None:
    """Write `ID@ISSUER` for each id that the files have from several issuers. Every other id stays as it is."""

    def issuer(scan: Scan) -> str | None:
        frame = metadata[scan.file, scan.frame]
        return frame.issuer if frame.patient == scan.patient else None

    separated = []
    for patient, scans in group_by(filter(issuer, inventory.scans), lambda scan: scan.patient or "").items():
        is_ambiguous = len(set(map(issuer, scans))) > 1
        for scan in scans:
            full_id = with_issuer(patient, issuer(scan))
            if is_ambiguous:
                rename_patient(scan, full_id)
                separated.append(full_id)
            else:
                scan.other_ids += (full_id,)
    if separated:
        inventory.notes.append(f"One id from several issuers counts as several patients: {some(distinct(separated))}.")


def recurring_ids(scans: Iterable[Scan], group_of: Callable[[Scan], str | None]) -> list[str]:
    """List the ids that two groups share, if both start at the same id and most of the smaller group's ids recur."""
    ids_by_group: dict[str, set[str]] = defaultdict(set)
    for scan in scans:
        group = group_of(scan)
        if group and scan.patient:
            ids_by_group[group].add(scan.patient)
    groups = (ids for ids in ids_by_group.values() if len(ids) > 1)
    for one, other in combinations(islice(groups, _MAX_GROUPS_COMPARED), 2):
        shared = one & other
        mostly_shared = len(shared) >= max(2, 0.8 * min(len(one), len(other)))
        if mostly_shared and min(one | other, key=natural) in shared:
            return sorted(shared, key=natural)
    return []


def _folder_at(scan: Scan, level: int) -> str | None:
    folders = scan.file.split("/")[:-1]
    return folders[level - 1] if level <= len(folders) else None


def _is_a_count(ids: list[str], *, from_one: bool) -> bool:
    """Tell whether the ids end in numbers that run on with few gaps, as a hospital's own ids do not."""
    endings = [re.search(r"([0-9]{1,18})[^0-9]*$", patient) for patient in ids]
    numbers = [int(ending[1]) for ending in endings if ending]
    if not numbers:
        return False
    return max(numbers) - min(numbers) < 2 * len(numbers) and (min(numbers) <= 1 or not from_one)


def _restarting_ids(scans: list[Scan], level: int) -> list[str]:
    """List the ids that seem to start again in each folder of a level.

    Class folders may start at any number. Other folders, and DICOM's own ids, must count from 0 or 1.
    """
    groups = {name for name in {_folder_at(scan, level) for scan in scans} if name and could_be_class(name)}

    def group_of(scan: Scan) -> str | None:
        name = _folder_at(scan, level)
        return name if name in groups else None

    shared = recurring_ids(scans, group_of) if len(groups) > 1 else []
    labels = {fold(label) for label in {scan.label for scan in scans} if label}
    are_classes = sum(is_diagnosis(name) or fold(name) in labels for name in groups) > 1
    return shared if _is_a_count(shared, from_one=not are_classes or any(scan.uid for scan in scans)) else []


def report_restarts(inventory: Inventory, scans: list[Scan]) -> None:
    """Ask about the ids of `scans` if they seem to restart. A date of birth settles who is who without asking."""
    scans = [scan for scan in scans if scan.patient and not (scan.person and scan.person.birth_digest)]
    for level in range(1, _MAX_LEVEL + 1):
        shared = _restarting_ids(scans, level)
        if shared:
            folders = distinct(_folder_at(scan, level) for scan in scans if scan.patient == shared[0])
            inventory.add_problem(
                f"The patient ids {shared[0]} to {shared[-1]} recur under every one of the folders {some(folders)}, "
                f"and count as {counted(len(shared), 'patient')}. If each folder numbers its patients afresh, set "
                f"'id_level: {level}' in the reading options. If they are the same people, set 'id_level: 0'.",
                id_level=level,
            )
            return


def separate_folders(scans: list[Scan], level: int) -> None:
    """Write `FOLDER-ID` for each patient, with the name of the scan's folder at that level."""
    for scan in scans:
        folder = _folder_at(scan, level)
        if folder and scan.patient:
            rename_patient(scan, f"{folder}-{scan.patient}")
