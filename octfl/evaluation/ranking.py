"""Ranking one site's scores among those of all sites, through histograms with fixed bins. AUC follows from that."""

import math

import numpy as np
from scipy.special import expit

BINS = 4096
_EDGES = expit(np.sinh(np.linspace(-math.asinh(104), math.asinh(17), BINS - 1)))
"""The edges span the probabilities that float32 can hold. Near one half, a bin is 0.0005 wide."""


def bins_of(scores: np.ndarray) -> np.ndarray:
    """The number of each probability's bin."""
    return np.searchsorted(_EDGES, scores, side="right")


def histogram(bins: np.ndarray, positive: np.ndarray, negative: np.ndarray, size: int = BINS) -> np.ndarray:
    """Shape (2, size). The numbers of positive and of negative cases in each bin."""
    return np.stack([np.bincount(bins[side], minlength=size) for side in (positive, negative)])


def placements(scores: np.ndarray, positive: np.ndarray, negative: np.ndarray, pooled: np.ndarray | None) -> np.ndarray:
    """For a positive case the share of negatives below it, and for any other the share of positives above it.

    Ties count half. The mean over either side is the AUC.

    Args:
        pooled: The `histogram` of all sites. Without it, the cases are ranked exactly, among themselves.
    """
    if pooled is None:
        distinct, bins = np.unique(scores, return_inverse=True)
        pooled = histogram(bins, positive, negative, len(distinct))
    else:
        bins = bins_of(scores)
    shares = pooled / np.maximum(pooled.sum(axis=1, keepdims=True), 1)
    positives_below, negatives_below = shares.cumsum(axis=1) - shares / 2
    return np.where(positive, negatives_below[bins], 1 - positives_below[bins])


def threshold_for(positives: np.ndarray, sensitivity: float) -> float:
    """The highest threshold at which new positive cases are expected to reach that sensitivity.

    A new case falls below the m-th lowest of n scores with a probability of m / (n + 1). If even m = 1 misses the
    target, the threshold is the lowest score.

    Args:
        positives: Shape (BINS,). The histogram of the positive cases' scores.
    """
    rank = max(math.floor((positives.sum() + 1) * (1 - sensitivity) + 1e-9), 1)
    number = np.searchsorted(positives.cumsum(), rank)
    return float(_EDGES[number - 1]) if number else 0.0
