"""Ranking one site's scores among those of all sites, through histograms. AUC follows from that.

A first histogram has fixed bins. A second divides the scores anew, into bins of about equal shares, so that few cases
tie however closely a model's scores crowd together.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

BINS = 2048
_EDGES = np.array([0, *expit(np.sinh(np.linspace(-math.asinh(104), math.asinh(17), BINS - 1))), 1 + 1e-6])
"""The fixed bins span the probabilities that float32 can hold. Near one half, each is 0.001 wide."""


def _shares(pooled: np.ndarray) -> np.ndarray:
    return pooled / np.maximum(pooled.sum(axis=1, keepdims=True), 1)


def bins_of(scores: np.ndarray, first: np.ndarray | None = None) -> np.ndarray:
    """The number of each probability's bin: a fixed one, or given the `first` histogram of all sites, a second one."""
    if first is None:
        return np.searchsorted(_EDGES[1:-1], scores, side="right")
    quantiles = np.interp(scores, _EDGES, [0, *_shares(first).mean(axis=0).cumsum()])
    return np.minimum(quantiles * BINS, BINS - 1).astype(int)


def histogram(bins: np.ndarray, positive: np.ndarray, negative: np.ndarray, size: int = BINS) -> np.ndarray:
    """Shape (2, size). The numbers of positive and of negative cases in each bin."""
    return np.stack([np.bincount(bins[side], minlength=size) for side in (positive, negative)])


def placements(
    scores: np.ndarray, positive: np.ndarray, negative: np.ndarray, pooled: Sequence[np.ndarray]
) -> np.ndarray:
    """For a positive case the share of negatives below it, and for any other the share of positives above it.

    Ties count half. The mean over either side is the AUC.

    Args:
        pooled: Both histograms of all sites. Without them, the cases are ranked exactly, among themselves.
    """
    if pooled:
        first, counts = pooled
        bins = bins_of(scores, first)
    else:
        distinct, bins = np.unique(scores, return_inverse=True)
        counts = histogram(bins, positive, negative, len(distinct))
    shares = _shares(counts)
    positives_below, negatives_below = shares.cumsum(axis=1) - shares / 2
    return np.where(positive, negatives_below[bins], 1 - positives_below[bins])


def threshold_for(positives: np.ndarray, sensitivity: float) -> float:
    """The highest threshold at which new positive cases are expected to reach that sensitivity.

    A new case falls below the m-th lowest of n scores with a probability of m / (n + 1). If even m = 1 misses the
    target, the threshold is the lowest score.

    Args:
        positives: Shape (BINS,). The first histogram of the positive cases' scores.
    """
    rank = max(math.floor((positives.sum() + 1) * (1 - sensitivity) + 1e-9), 1)
    number = np.searchsorted(positives.cumsum(), rank)
    return float(_EDGES[number])
