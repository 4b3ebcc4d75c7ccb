"""The test set of data that came already split, by folders such as `train/` and `test/` or by a `split` column."""

from collections.abc import Sequence

import numpy as np

from octfl.data.records import Scan


def own_test_set(scans: Sequence[Scan]) -> np.ndarray:
    """Mark the scans of the subset `test`, shape (N,). Where there is none, the subset `val` stands for it."""
    subsets = {scan.subset for scan in scans}
    wanted = "test" if "test" in subsets else "val"
    return np.array([scan.subset == wanted for scan in scans], dtype=bool)
