"""Making labels wrong on purpose."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import fold, suggest
from octfl.experiments.split.partition import round_half_up

Noise = Literal["symmetric", "asymmetric", "ordinal", "patient", "hardest", "look-alike"]
Transitions = Mapping[str, str | Sequence[str]]
_KERMANY_TRANSITIONS = {"cnv": "drusen", "drusen": "cnv", "dme": "normal"}


def _default_mistakes(noise: Noise, count: int) -> np.ndarray:
    steps_ahead = np.arange(count) - np.arange(count)[:, None]
    if noise == "asymmetric":  # to the next class: one way between two, and in a ring among more
        return steps_ahead == 1 if count == 2 else steps_ahead % count == 1
    if noise == "ordinal":
        return np.abs(steps_ahead) == 1
    return steps_ahead != 0


def allowed_mistakes(noise: Noise, classes: Sequence[str], transitions: Transitions | None) -> np.ndarray:
    """Build a (C, C) mask that is true where a scan of the row's class may be given the column's."""
    number = {fold(name): i for i, name in enumerate(classes)}
    if transitions is None and noise == "asymmetric" and number.keys() == {*_KERMANY_TRANSITIONS, "normal"}:
        transitions = _KERMANY_TRANSITIONS
    if transitions is None:
        return _default_mistakes(noise, len(classes))
    allowed = np.zeros((len(classes), len(classes)), dtype=bool)
    for source, targets in transitions.items():
        for target in [targets] if isinstance(targets, str) else targets:
            for name in (source, target):
                if fold(name) not in number:
                    raise InputError(f"The transition map names '{name}', no class here. {suggest(name, classes)}")
            if fold(source) == fold(target):
                raise InputError(f"The transition map sends '{source}' to itself. Remove that pair.")
            allowed[number[fold(source)], number[fold(target)]] = True
    return allowed | allowed.T if noise == "look-alike" else allowed


def at_random(labels: np.ndarray, allowed: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Change exactly round(rate · n) of the n labels of each class that has an allowed mistake."""
    return by_patient(labels, np.arange(len(labels)), allowed, rate, rng)


def by_patient(
    labels: np.ndarray, groups: np.ndarray, allowed: np.ndarray, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Give all of a patient's scans of a class one mistake, for up to round(rate · n) scans of each class."""
    noisy = labels.copy()
    for label in np.flatnonzero(allowed.any(axis=1)):
        scans = np.flatnonzero(labels == label)
        _, patient_of, sizes = np.unique(groups[scans], return_inverse=True, return_counts=True)
        given = np.full(len(sizes), label)
        left_to_change = round_half_up(rate * len(scans))
        mistakes = rng.choice(np.flatnonzero(allowed[label]), len(sizes))
        for patient in rng.permutation(len(sizes)):
            if sizes[patient] <= left_to_change:
                given[patient] = mistakes[patient]
                left_to_change -= sizes[patient]
        noisy[scans] = given[patient_of]
    return noisy


def hardest_first(labels: np.ndarray, likeness: np.ndarray, allowed: np.ndarray, rate: float) -> np.ndarray:
    """Give the scans that look most like another class that class. `likeness` is (N, C); higher is more alike."""
    rivals = np.where(allowed[labels], likeness, -np.inf)
    margin = likeness[np.arange(len(labels)), labels] - rivals.max(axis=1)
    noisy = labels.copy()
    for label in np.flatnonzero(allowed.any(axis=1)):
        scans = np.flatnonzero(labels == label)
        by_margin = scans[np.argsort(margin[scans], kind="stable")]
        chosen = by_margin[: round_half_up(rate * len(scans))]
        noisy[chosen] = rivals[chosen].argmax(axis=1)
    return noisy
