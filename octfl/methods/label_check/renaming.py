"""The classes that emerge from the features may carry each other's names. These are the renamings to try.

Under a renaming, the name c goes to the class now called `renaming[c]`.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations, permutations

import numpy as np
from scipy.optimize import linear_sum_assignment

_ALL_UP_TO = 5
_BLAMED_SHARE, _BLAMED_LABELS = 0.08, 3


@cache
def _fixed(classes: int) -> np.ndarray:
    if classes <= _ALL_UP_TO:
        return np.array(list(permutations(range(classes))))
    rows = np.tile(np.arange(classes), (1 + classes * (classes - 1) // 2, 1))
    for row, (a, b) in zip(rows[1:], combinations(range(classes), 2), strict=True):
        row[[a, b]] = b, a
    return rows


def renamings(candidate: Sequence[int]) -> np.ndarray:
    """Shape (R, C). The first row changes nothing, and the last is `candidate`.

    Up to five classes the others are all the permutations; beyond, the swaps of two names.
    """
    return np.vstack([_fixed(len(candidate)), candidate])


def best_renaming(counts: np.ndarray) -> np.ndarray:
    """The renaming that makes the most labels right, by `counts` of recorded labels (rows) and classes (columns)."""
    return linear_sum_assignment(counts + 1e-6 * np.eye(len(counts)), maximize=True)[1]


def wrong_labels(counts: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Shape (R,). How many of `counts` are wrong labels under each of the renamings `names`."""
    return counts.sum() - counts[np.arange(len(counts)), names].sum(axis=1)


def blamed(counts: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Shape (R,). Whether each renaming leaves a site with more wrong labels than a careful one has."""
    return wrong_labels(counts, names) > max(_BLAMED_SHARE * counts.sum(), _BLAMED_LABELS)
