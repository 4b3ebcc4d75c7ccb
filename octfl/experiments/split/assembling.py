"""Assembling cases from single B-scans, since no public set at hand has whole volumes with a diagnosis for each eye.

The shares follow the label lists of the Noor Eye Hospital set (Sotoudeh-Paima et al., 2022). Each scan goes into one
case at most. Where there are too few for that, a scan fills several neighbouring slices of its case.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.data.cases import case_numbers, healthy_class, members, patient_groups
from octfl.data.records import Scan

_DISEASED_SHARE_BETA = 1.4, 0.85
"""The beta distribution of the share of an eye's slices that show its disease: median 2/3, first decile 1/5."""
_MIN_DISEASED_SHARE = 0.1
_DRUSEN_IN_CNV = 0.61
"""The share of a CNV eye's slices without CNV that show drusen."""
_STRAY_SHARE = 0.005
"""The share of a healthy eye's slices that show a disease."""
_SIZE_SPREAD = 0.15
_HEALTHY_CASE_SHARE = 0.25
_CASES_PER_SITE = 40
Patients = list[list[int]]
"""Each patient's scan numbers."""


@dataclass
class Case:
    """An assembled eye: its diagnosis, the number of slices it is to have of each class, and the scans dealt to it."""

    label: int
    counts: dict[int, int]
    scans: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def slices(self) -> list[int]:
        """List the scan of each slice. The diagnosis lies in the middle, and replaces any class that got no scan."""
        counts = {label: count for label, count in self.counts.items() if self.scans[label] and label != self.label}
        other_slices = sum(counts.values())
        counts[self.label] = sum(self.counts.values()) - other_slices
        slices = []
        for label, count in counts.items():
            scans = self.scans[label][:count]
            slices += [scans[i * len(scans) // count] for i in range(count)]
        return np.roll(slices, -(other_slices // 2)).tolist()


def _patients_by_class(
    true: np.ndarray, groups: np.ndarray, healthy: int, rng: np.random.Generator
) -> dict[int, Patients]:
    """List each class's patients in random order. A patient with any healthy scan gives only the healthy ones."""
    scans_by_patient = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    by_class = defaultdict(list)
    for patient in rng.permutation(len(scans_by_patient)):
        scans = scans_by_patient[patient]
        label = healthy if healthy in true[scans] else int(np.bincount(true[scans]).argmax())
        by_class[label].append(scans[true[scans] == label].tolist())
    return by_class


def _diagnoses(by_class: dict[int, Patients], healthy: int, size: int, sites: int) -> list[int]:
    """Choose the cases' diagnoses.

    Every case needs healthy scans, so those limit the number of cases. A disease's share of the cases is proportional
    to the square root of its number of patients.
    """
    healthy_scans = sum(map(len, by_class[healthy]))
    wanted = max(2 * healthy_scans // size, min(_CASES_PER_SITE * sites, 2 * healthy_scans // 3))
    turns = sorted(
        (turn / len(patients) ** 0.5, label)
        for label, patients in by_class.items()
        if label != healthy
        for turn in range((len(patients) + 1) // 2)
    )
    diseased = [label for _, label in turns[: round(wanted * (1 - _HEALTHY_CASE_SHARE))]]
    healthy_cases = min(round(wanted * _HEALTHY_CASE_SHARE), (len(by_class[healthy]) + 1) // 2)
    return [healthy] * healthy_cases + diseased


def _plan_case(label: int, mean_size: int, classes: Sequence[str], healthy: int, rng: np.random.Generator) -> Case:
    """Draw the number of slices of each class for a case with the diagnosis `label`."""
    size = max(round(mean_size * rng.uniform(1 - _SIZE_SPREAD, 1 + _SIZE_SPREAD)), 2)
    drusen = next((number for number, name in enumerate(classes) if fold(name) == "drusen"), None)
    if label == healthy:
        diseases = np.delete(np.arange(len(classes)), healthy)
        stray = int(rng.choice(diseases)) if drusen is None else drusen
        others = {stray: min(int(rng.binomial(size, _STRAY_SHARE)), size // 10)}
    else:
        diseased_share = max(rng.beta(*_DISEASED_SHARE_BETA), _MIN_DISEASED_SHARE)
        others = {healthy: size - int(np.ceil(size * diseased_share))}
        if fold(classes[label]) == "cnv" and drusen is not None:
            others[drusen] = int(rng.binomial(others[healthy], _DRUSEN_IN_CNV))
            others[healthy] -= others[drusen]
    counts = {other: count for other, count in others.items() if count}
    counts[label] = size - sum(others.values())
    return Case(label, counts)


def _deal(patients: Patients, cases: list[Case], label: int) -> None:
    """Give each case one patient's scans of class `label`. Each further patient goes to the case that lacks most."""
    if not cases:
        return
    wanted = np.array([case.counts[label] for case in cases])
    held = np.zeros(len(cases))
    for turn, scans in enumerate(patients):
        receiver = turn if turn < len(cases) else int((held / wanted).argmin())
        cases[receiver].scans[label] += scans
        held[receiver] += len(scans)


def _deal_healthy(patients: Patients, cases: list[Case], healthy: int) -> None:
    """Deal half of the healthy patients to healthy eyes, and the rest, divided if too few, to diseased eyes."""
    healthy_eyes = [case for case in cases if case.label == healthy]
    diseased_eyes = [case for case in cases if case.label != healthy and healthy in case.counts]
    half = (len(patients) + 1) // 2
    _deal(patients[:half], healthy_eyes, healthy)
    parts = patients[half:]
    while len(parts) < len(diseased_eyes):
        largest = max(parts, key=len, default=[])
        if len(largest) < 2:
            break
        parts.remove(largest)
        middle = len(largest) // 2
        parts += [largest[:middle], largest[middle:]]
    _deal(parts, diseased_eyes, healthy)


def assemble(
    scans: Sequence[Scan], classes: Sequence[str], size: int, sites: int, rng: np.random.Generator
) -> tuple[list[list[int]], np.ndarray, np.ndarray]:
    """Build cases of about `size` slices from labelled scans.

    Returns:
        Each case's scan numbers, its diagnosis, and its group, which is equal for cases that share a real patient.
    """
    healthy = healthy_class(classes)
    if healthy is None:
        raise InputError(
            f"--cases mixes healthy scans into every eye, and none of {', '.join(classes)} is named normal, healthy, "
            "control or NO. Map the healthy class to NORMAL under 'spellings' in the file given to --reading."
        )
    if members(case_numbers(scans)):
        raise InputError(
            "--cases needs a label for each B-scan, and these scans are whole cases already. Leave it out."
        )
    true = np.array([classes.index(scan.label or "") for scan in scans])
    by_class = _patients_by_class(true, patient_groups(list(scans)), healthy, rng)
    cases = [_plan_case(label, size, classes, healthy, rng) for label in _diagnoses(by_class, healthy, size, sites)]
    rng.shuffle(cases)  # a case's number must not give away its class
    if len({case.label for case in cases}) < 2:
        raise InputError(f"--cases needs more patients, with scans of {classes[healthy]} and of a disease. Add some.")
    _deal_healthy(by_class.pop(healthy), cases, healthy)
    for label, patients in by_class.items():
        diagnosed = [case for case in cases if case.label == label]
        incidental = [case for case in cases if case.label != label and label in case.counts]
        _deal(patients, diagnosed + incidental, label)
    slices = [case.slices() for case in cases]
    as_volumes = [replace(scans[i], volume=str(case)) for case, numbers in enumerate(slices) for i in numbers]
    first_slices = np.cumsum([0, *map(len, slices)])[:-1]
    return slices, np.array([case.label for case in cases]), patient_groups(as_volumes)[first_slices]
