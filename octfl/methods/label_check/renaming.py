"""Label switching: the classes that the check finds may carry each other's names, and sites may differ on them.

A renaming is a permutation of the classes. Under it, the name c goes to the class now called `renaming[c]`. `counts`
are a site's labels by recorded class (rows) and found class (columns).
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

_TOLERATED_SHARE = 0.08
_TOLERATED_LABELS = 3
_VOTE_OF_A_CARELESS_SITE = 0.01
_VOTE_OF_A_TRUSTED_SITE = 1000
_FEWEST_RENAMED = 4
_LEAST_SWAPPED_SHARE = 0.85
_LEAST_ROTATED_SHARE = 0.95


def best_renaming(counts: np.ndarray) -> np.ndarray:
    """The renaming that makes the most labels right."""
    return linear_sum_assignment(counts + 1e-6 * np.eye(len(counts)), maximize=True)[1]


def vote(counts: np.ndarray, trusted: bool) -> np.ndarray:
    """A site's say in naming the classes: its counts. They weigh little unless a renaming makes nearly all right."""
    if trusted:
        return _VOTE_OF_A_TRUSTED_SITE * counts
    wrong = counts.sum() - np.trace(counts[:, best_renaming(counts)])
    is_careful = wrong <= max(_TOLERATED_SHARE * counts.sum(), _TOLERATED_LABELS)
    return counts if is_careful else _VOTE_OF_A_CARELESS_SITE * counts


def named_otherwise(counts: np.ndarray) -> np.ndarray:
    """The classes that a careful site calls by other names throughout, (C,). The scans cannot say who is right.

    An exchange of two names is the likely accident, so it needs less evidence than a rotation of more.
    """
    classes = np.arange(len(counts))
    renaming = best_renaming(counts)
    renamed = counts[:, renaming]
    right = np.diag(renamed)
    sizes = renamed.sum(axis=0)
    moved = renaming != classes
    least_share = _LEAST_SWAPPED_SHARE if (renaming[renaming] == classes)[right >= 1].all() else _LEAST_ROTATED_SHARE
    throughout = right[moved].sum() >= max(least_share * sizes[moved].sum(), _FEWEST_RENAMED)
    otherwise_careful = (right >= sizes / 2 - _TOLERATED_LABELS).all()
    held = moved & (right >= 1)
    return (held | np.isin(classes, renaming[held])) & throughout & otherwise_careful
