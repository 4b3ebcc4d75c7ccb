"""Histograms with fixed logarithmic bins. They add up over the sites, and give the quantiles of all their values."""

import numpy as np

BINS = 256
_EDGES = np.geomspace(1e-4, 1e4, BINS - 1)


def bin_of(values: np.ndarray | float) -> np.ndarray:
    """The number of each value's bin."""
    return np.searchsorted(_EDGES, values)


def histogram_of(values: np.ndarray) -> np.ndarray:
    """Count the values in each bin. Shape (BINS,)."""
    return np.bincount(bin_of(values), minlength=BINS)


def value_of(number: int) -> float:
    """The upper edge of a bin."""
    return float(_EDGES[min(number, BINS - 2)])


def quantile_of(histogram: np.ndarray, share: float) -> float:
    """The upper edge of the bin that holds the quantile `share`."""
    return value_of(int(np.searchsorted(np.cumsum(histogram), histogram.sum() * share)))
