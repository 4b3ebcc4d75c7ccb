"""Label switching: the classes that the check converges to may carry each other's names.

A renaming is a permutation of the classes. Under it, the name c goes to the class now called `renaming[c]`.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations, permutations

import numpy as np
from scipy.optimize import linear_sum_assignment

_MOST_CLASSES_FOR_ALL_PERMUTATIONS = 5
_TOLERATED_SHARE = 0.08
_TOLERATED_LABELS = 3


@cache
def _standard_renamings(classes: int) -> np.ndarray:
    if classes <= _MOST_CLASSES_FOR_ALL_PERMUTATIONS:
        return np.array(list(permutations(range(classes))))
    rows = [np.arange(classes)]
    for a, b in combinations(range(classes), 2):
        swap = np.arange(classes)
        swap[[a, b]] = b, a
        rows.append(swap)
    return np.array(rows)


def renamings(candidate: Sequence[int]) -> np.ndarray:
    """The renamings to try, (R, C). The first row changes nothing, and the last is `candidate`.

    Up to five classes the others are all the permutations. Beyond that they are the swaps of two names.
    """
    return np.vstack([_standard_renamings(len(candidate)), candidate])


def best_renaming(counts: np.ndarray) -> np.ndarray:
    """The renaming that makes the most labels right, by `counts` of recorded labels (rows) and classes (columns)."""
    return linear_sum_assignment(counts + 1e-6 * np.eye(len(counts)), maximize=True)[1]


def wrong_labels(counts: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """How many of the labels in `counts` are wrong under each of the renamings `tried`. Shape (R,)."""
    return counts.sum() - counts[np.arange(len(counts)), tried].sum(axis=1)


def blamed(counts: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """Whether each of the renamings `tried` leaves a site with more wrong labels than a careful one has. Shape (R,)."""
    return wrong_labels(counts, tried) > max(_TOLERATED_SHARE * counts.sum(), _TOLERATED_LABELS)
