"""Whether new scans differ from earlier ones, by permutation tests that move whole patients."""

from dataclasses import dataclass
from math import comb

import numpy as np
from scipy.sparse import csr_array

from octfl.common.seeds import stream

_PERMUTATIONS = 999
_AT_ONCE = 111
SIGNIFICANCE = 0.005
"""For each of the three tests, so that together they raise at most 1.5% false alarms."""
_LEAST_FEATURE_SHIFT = 0.05
_LEAST_SHARE_SHIFT = 0.1
"""Among thousands of scans any difference is significant. One below these is too small for an alarm."""


@dataclass(frozen=True)
class Shift:
    """One test's result: the size of the difference, its p-value, and whether both call for an alarm."""

    score: float
    p_value: float
    shifted: bool


def can_be_tested(earlier_patients: int, new_patients: int) -> bool:
    """Whether that many patients can be permuted in enough ways for any shift to be significant."""
    smaller = min(earlier_patients, new_patients, _PERMUTATIONS)
    return comb(earlier_patients + new_patients, smaller) > _PERMUTATIONS


def _mean_differences(values: np.ndarray, patients: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """The new scans' mean of `values`, (N, D), minus the earlier scans'. Further rows have the patients permuted."""
    sums = csr_array((np.ones(len(patients), np.float32), (patients, np.arange(len(patients))))) @ values
    sizes = np.bincount(patients)
    total = sums.sum(axis=0)
    new_patients = np.bincount(patients, is_new) > 0

    def differences(chosen: np.ndarray) -> np.ndarray:
        count = (chosen @ sizes)[:, None]
        new = chosen.astype(np.float32) @ sums
        return new / count - (total - new) / (len(patients) - count)

    rng = stream("drift")
    rows = [differences(new_patients[None])]
    for _ in range(_PERMUTATIONS // _AT_ONCE):
        rows.append(differences(rng.permuted(np.tile(new_patients, (_AT_ONCE, 1)), axis=1)))
    return np.concatenate(rows)


def _tested(score: float, statistics: np.ndarray, least: float) -> Shift:
    p_value = float((statistics >= statistics[0] - 1e-9).mean())
    return Shift(score, p_value, shifted=p_value <= SIGNIFICANCE and score >= least)


def feature_shift(features: np.ndarray, patients: np.ndarray, is_new: np.ndarray) -> Shift:
    """The squared shift of the standardised mean, averaged over the features, less what chance alone gives.

    Args:
        features: Shape (N, D), of the earlier and the new scans together.
        patients: Shape (N,). Numbered from 0. No number is on both sides.
        is_new: Shape (N,).
    """
    centred = features.astype(np.float32)
    centred -= centred.mean(axis=0)
    variance = centred.var(axis=0)
    standardised = centred / np.sqrt(variance + 1e-3 * variance.mean() + 1e-12)
    squares = (_mean_differences(standardised, patients, is_new) ** 2).mean(axis=1)
    return _tested(max(float(squares[0] - squares[1:].mean()), 0), squares, _LEAST_FEATURE_SHIFT)


def share_shift(categories: np.ndarray, patients: np.ndarray, is_new: np.ndarray) -> Shift:
    """The share of the scans that would have to change category, (N,), for both sides to have the same shares."""
    one_hot = np.eye(categories.max() + 1, dtype=np.float32)[categories]
    distances = np.abs(_mean_differences(one_hot, patients, is_new)).sum(axis=1) / 2
    return _tested(float(distances[0]), distances, _LEAST_SHARE_SHIFT)
