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
from octfl.data.cases import case_numbers, healthy_class, members
from octfl.data.records import Scan, patient_groups

_OWN_SHARE = 1.4, 0.85
"""A beta distribution with a median of two thirds, and a tenth of its draws under a fifth."""
_LEAST_OWN_SHARE = 0.1
_DRUSEN_IN_CNV = 0.61
"""Of a CNV eye's other slices."""
_STRAY_SHARE = 0.005
"""Of a healthy eye's slices, those that show a disease."""
_SIZE_SPREAD = 0.15
_HEALTHY_CASES = 0.25
_CASES_PER_SITE = 40


@dataclass
class Case:
    """An assembled eye: its diagnosis, the number of slices it is to have of each class, and the scans dealt to it."""

    label: int
    counts: dict[int, int]
    scans: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def slices(self) -> list[int]:
        """The scan of each slice, with its own class in the middle. A class that got no scan is replaced by that."""
        counts = {c: n for c, n in self.counts.items() if self.scans[c] and c != self.label}
        counts[self.label] = sum(self.counts.values()) - sum(counts.values())
        slices = [self.scans[c][i * min(len(self.scans[c]), n) // n] for c, n in counts.items() for i in range(n)]
        return np.roll(slices, -((len(slices) - counts[self.label]) // 2)).tolist()


def _patients(true: np.ndarray, groups: np.ndarray, healthy: int, rng: np.random.Generator) -> dict[int, list]:
    """For each class, its patients' scans, in random order. A patient stands for one class, and healthy if it can."""
    by_group, found = (
        np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]),
        defaultdict(list),
    )
    for own in (by_group[group] for group in rng.permutation(len(by_group))):
        c = healthy if healthy in true[own] else int(np.bincount(true[own]).argmax())
        found[c].append(own[true[own] == c].tolist())
    return found


def _diagnoses(patients: dict[int, list], healthy: int, size: int, sites: int) -> list[int]:
    """As many cases as the healthy scans allow, which all cases need, with each disease by the root of its patients."""
    scans = sum(map(len, patients[healthy]))
    wanted = max(2 * scans // size, min(_CASES_PER_SITE * sites, 2 * scans // 3))
    turns = sorted(
        (k / len(own) ** 0.5, c) for c, own in patients.items() if c != healthy for k in range((len(own) + 1) // 2)
    )
    diseased = [c for _, c in turns[: round(wanted * (1 - _HEALTHY_CASES))]]
    return [healthy] * min(round(wanted * _HEALTHY_CASES), (len(patients[healthy]) + 1) // 2) + diseased


def _recipe(label: int, size: int, classes: Sequence[str], healthy: int, rng: np.random.Generator) -> Case:
    size = max(round(size * rng.uniform(1 - _SIZE_SPREAD, 1 + _SIZE_SPREAD)), 2)
    drusen = next((c for c, name in enumerate(classes) if fold(name) == "drusen"), None)
    if label == healthy:
        stray = drusen if drusen is not None else int(rng.choice(np.delete(np.arange(len(classes)), healthy)))
        others = {stray: min(int(rng.binomial(size, _STRAY_SHARE)), size // 10)}
    else:
        others = {healthy: size - int(np.ceil(size * max(rng.beta(*_OWN_SHARE), _LEAST_OWN_SHARE)))}
        if fold(classes[label]) == "cnv" and drusen is not None:
            others[drusen] = int(rng.binomial(others[healthy], _DRUSEN_IN_CNV))
            others[healthy] -= others[drusen]
    return Case(label, {c: n for c, n in others.items() if n} | {label: size - sum(others.values())})


def _deal(patients: list[list[int]], cases: list[Case], c: int) -> None:
    """Give each case a patient's scans of class `c`, and the other patients to those that repeat theirs the most."""
    wanted, held = np.array([case.counts[c] for case in cases]), np.zeros(len(cases))
    for turn, scans in enumerate(patients if cases else ()):
        k = turn if turn < len(cases) else int((held / wanted).argmin())
        cases[k].scans[c] += scans
        held[k] += len(scans)


def _deal_healthy(patients: list[list[int]], cases: list[Case], healthy: int) -> None:
    """Half of the patients go to healthy eyes. The others are divided among the diseased eyes if they are too few."""
    own = [case for case in cases if case.label == healthy]
    others = [case for case in cases if case.label != healthy and healthy in case.counts]
    half = (len(patients) + 1) // 2
    _deal(patients[:half], own, healthy)
    parts = patients[half:]
    while len(parts) < len(others) and len(most := max(parts, key=len, default=[])) > 1:
        parts.remove(most)
        parts += [most[: len(most) // 2], most[len(most) // 2 :]]
    _deal(parts, others, healthy)


def assemble(
    scans: Sequence[Scan], classes: Sequence[str], size: int, sites: int, rng: np.random.Generator
) -> tuple[list[list[int]], np.ndarray, np.ndarray]:
    """Build cases of about `size` slices from labelled scans.

    Returns:
        Each case's scan numbers, its diagnosis, and its group, which is equal for cases that share a real patient.
    """
    if (healthy := healthy_class(classes)) is None:
        raise InputError(
            f"--cases mixes healthy scans into every eye, and none of {', '.join(classes)} is named normal, healthy, "
            "control or NO. Map the healthy class to NORMAL under 'spellings' in the file given to --reading."
        )
    if members(case_numbers(scans)):
        raise InputError(
            "--cases needs a label for each B-scan, and these scans are whole cases already. Leave it out."
        )
    true = np.array([classes.index(scan.label or "") for scan in scans])
    patients = _patients(true, patient_groups(list(scans)), healthy, rng)
    cases = [_recipe(label, size, classes, healthy, rng) for label in _diagnoses(patients, healthy, size, sites)]
    rng.shuffle(cases)  # a case's number must not give away its class
    if len({case.label for case in cases}) < 2:
        raise InputError(f"--cases needs more patients, with scans of {classes[healthy]} and of a disease. Add some.")
    _deal_healthy(patients.pop(healthy), cases, healthy)
    for c, own in patients.items():
        _deal(own, sorted((case for case in cases if c in case.counts), key=lambda case: case.label != c), c)
    slices = [case.slices() for case in cases]
    groups = patient_groups([replace(scans[i], volume=str(k)) for k, own in enumerate(slices) for i in own])
    firsts = np.cumsum([0, *map(len, slices)])[:-1]
    return slices, np.array([case.label for case in cases]), groups[firsts]
