"""Estimates with 95% intervals that allow for one patient's scans being alike.

A measure's variance is estimated from sums over patients: for a share as by Rao and Scott (1992), and for AUC as by
Obuchowski (1997). It gives the number of independent scans that would be as informative, and so a Wilson interval.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from octfl.evaluation.scores import Estimate
from octfl.evaluation.wilson import Z, wilson


def _estimate(value: float, influence: np.ndarray, patients: np.ndarray, fewest: int) -> Estimate:
    """Give a measure its interval.

    Args:
        influence: Shape (N,). Each scan's contribution to the estimate's error.
        fewest: The number of patients on the smaller side. It is the sample size where the variance is zero.
    """
    if fewest < 2:
        return Estimate(value=value, low=None, high=None)
    sums = np.bincount(np.unique(patients, return_inverse=True)[1], influence)
    variance = (sums**2).sum() * len(sums) / (len(sums) - 1)
    variance *= (stdtrit(fewest - 1, 0.975) / Z) ** 2  # for its being estimated, after Korn and Graubard (1998)
    effective_size = min(value * (1 - value) / variance, len(influence)) if variance > 1e-24 else fewest
    low, high = wilson(value, effective_size)
    return Estimate(value=value, low=low, high=high)


def proportion(hits: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """Estimate the share of scans that are hits, or any mean of values from 0 to 1. Arrays are (N,). None if empty."""
    if not len(hits):
        return None
    share = float(hits.mean())
    return _estimate(share, (hits - share) / len(hits), patients, len(np.unique(patients)))


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compute, for each value, the share of `others` below it, with ties counting half."""
    others = np.sort(others)
    return (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / (2 * len(others))


def auc(scores: np.ndarray, positive: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """Estimate the area under the ROC curve. Arrays are (N,). None unless there are positives and negatives."""
    from sklearn.metrics import roc_auc_score  # slow to import

    negative = ~positive
    if not positive.any() or not negative.any() or not np.isfinite(scores).all():
        return None
    area = float(roc_auc_score(positive, scores))
    influence = np.empty(len(scores))
    influence[positive] = (_share_below(scores[positive], scores[negative]) - area) / positive.sum()
    influence[negative] = (1 - _share_below(scores[negative], scores[positive]) - area) / negative.sum()
    fewest = min(len(np.unique(patients[positive])), len(np.unique(patients[negative])))
    return _estimate(area, influence, patients, fewest)


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Average independent shares, combining their intervals by variance recovery (MOVER).

    A share without an interval may lie anywhere from 0 to 1.
    """
    values = np.array([estimate.value for estimate in estimates])
    mean = float(values.mean())
    if all(estimate.low is None for estimate in estimates):
        return Estimate(value=mean, low=None, high=None)
    ends = np.array([(0, 1) if e.low is None else (e.low, e.high) for e in estimates])
    below, above = np.linalg.norm(ends - values[:, None], axis=0) / len(values)
    return Estimate(value=mean, low=max(mean - below, 0), high=min(mean + above, 1))
