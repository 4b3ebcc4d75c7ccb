"""Keeping the difference between two of a site's class sums from coming close to one patient's features.

The other sites can read each pass's total. The difference of two totals is Σ w·x Δᵀ, where Δ is the change in a scan's
target. If few scans changed, or few in one class, that is little more than their features.
"""

from collections.abc import Sequence

import numpy as np

_LEAST_TARGET = 0.02
_MOST_SWEEPS = 4


def without_traces(targets: np.ndarray) -> np.ndarray:
    """The targets without their tiny entries, which would single out the scans that have the largest of those."""
    kept = np.where(targets < _LEAST_TARGET * targets.max(axis=1, keepdims=True), 0, targets)
    return kept / np.maximum(kept.sum(axis=1, keepdims=True), 1e-300)


def largest_shares(changes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each scan, a bound on its unit's share of the squared `changes`, (N, C), in any combination of the classes.

    For one scan that is its statistical leverage among the changes.
    """
    inverse = np.linalg.pinv(changes.T @ changes, rcond=1e-10, hermitian=True)
    leverages = ((changes @ inverse) * changes).sum(axis=1)
    return np.minimum(np.bincount(units, leverages), 1)[units]


def _exposed(changes: np.ndarray, units: np.ndarray, fewest: int) -> np.ndarray:
    """Whether each scan's change stands out: too few units changed, or its unit has over twice a fair share."""
    changed = np.abs(changes).max(axis=1) > 0
    if len(np.unique(units[changed])) < fewest:
        return changed
    return largest_shares(changes, units) * fewest > 2 + 1e-6


def discreet(
    targets: np.ndarray, earlier: Sequence[np.ndarray], units: np.ndarray, fewest: int, sizes: np.ndarray | float = 1
) -> np.ndarray:
    """The targets, with the earlier one again wherever a change would stand out.

    Against each of the `earlier` targets, none or at least `fewest` units have then changed, and none makes up more
    than two parts in `fewest` of the difference. Where that cannot be had, all of the latest targets are sent again.

    Args:
        sizes: Shape (N, 1). The length of each scan's term in a sum.
    """
    targets = targets.copy()
    for _ in range(_MOST_SWEEPS):
        settled = True
        for sent in reversed(earlier):
            exposed = _exposed((targets - sent) * sizes, units, fewest)
            while exposed.any():
                targets[exposed] = sent[exposed]
                exposed = _exposed((targets - sent) * sizes, units, fewest)
                settled = False
        if settled:
            return targets
    return earlier[-1]
