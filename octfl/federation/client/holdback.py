"""Which of a site's patients are held back for evaluation."""

import numpy as np

from octfl.common.seeds import stream
from octfl.data.cases import patient_groups
from octfl.data.records import Scan


def hold_back(scans: list[Scan], share: float, seed: int, site: str) -> np.ndarray:
    """Choose the scans of a random `share` of the patients, as a mask of shape (N,)."""
    groups = patient_groups(scans)
    order = stream(seed, site, "holdback").permutation(groups.max() + 1)
    return np.isin(groups, order[: round(share * len(order))])
