"""The classes that emerge from the features may carry each other's names. These are the renamings to try."""

from functools import cache
from itertools import combinations, permutations

import numpy as np

_ALL_UP_TO = 5


@cache
def renamings(classes: int) -> np.ndarray:
    """Shape (R, C). Name c goes to the class now called `renaming[c]`. The first row changes nothing.

    Up to five classes these are all the permutations; beyond, the swaps of two names.
    """
    if classes <= _ALL_UP_TO:
        return np.array(list(permutations(range(classes))))
    rows = np.tile(np.arange(classes), (1 + classes * (classes - 1) // 2, 1))
    for row, (a, b) in zip(rows[1:], combinations(range(classes), 2), strict=True):
        row[[a, b]] = b, a
    return rows
