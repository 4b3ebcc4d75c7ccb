"""Counting the patients behind a site's scans. `groups`, (N,), numbers each scan's patient."""

from collections.abc import Sequence

import numpy as np


def patients_by_class(labels: np.ndarray, groups: np.ndarray, classes: int) -> np.ndarray:
    """Shape (C,). The number of patients who have a scan with each label."""
    labelled = labels >= 0
    pairs = np.unique(groups[labelled] * classes + labels[labelled])  # one number for each patient and label
    return np.bincount(pairs % classes, minlength=classes)


def patients_in(groups: np.ndarray) -> int:
    """The number of distinct patients."""
    return len(np.unique(groups))


def _fewest(count: float, groups: np.ndarray) -> int:
    """The fewest of these patients whose scans come to `count`."""
    sizes = np.sort(np.unique(groups, return_counts=True)[1])[::-1]
    return int(np.searchsorted(np.cumsum([0, *sizes]), min(count - 1e-6, len(groups))))


def fewest_patients(groups: np.ndarray, labellings: Sequence[np.ndarray], count: float, label: int | None) -> int:
    """A lower bound on the patients behind a statistic over `count` scans, of the class `label` if it is given.

    It is exact for a statistic over a whole class under one of the `labellings`, over the labelled scans, or over all.
    """
    candidates = [groups[labels >= 0 if label is None else labels == label] for labels in labellings]
    exact = [scans for scans in candidates if len(scans) == count]
    larger = [scans for scans in candidates if label is not None and len(scans) > count]
    return min(_fewest(count, scans) for scans in exact or larger or [groups])
