"""Which unlabelled scans get a proposed label, and in which order people should grade the others."""

import numpy as np

_LEAST_PROBABILITY_TO_PROPOSE = 0.9
_MOST_PROPOSED = 1000


def _rank_within_patient(cost: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each scan's rank by `cost` among its patient's. Sorting by it takes one scan of every patient before a second."""
    order = np.lexsort((cost, groups))
    sorted_groups = groups[order]
    ranks = np.empty(len(groups), dtype=np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(sorted_groups, sorted_groups)
    return ranks


def surest(probabilities: np.ndarray, groups: np.ndarray, familiar: np.ndarray) -> np.ndarray:
    """The numbers of the scans whose predicted class is probable enough to propose, the most probable first.

    Only `familiar` scans qualify: the model is just as sure of another scanner's scans, and wrong far more often.
    """
    confidence = probabilities.max(axis=1) * familiar
    order = np.lexsort((-confidence, _rank_within_patient(-confidence, groups)))
    return order[confidence[order] >= _LEAST_PROBABILITY_TO_PROPOSE][:_MOST_PROPOSED]


def grading_order(probabilities: np.ndarray, groups: np.ndarray, proposed: np.ndarray) -> np.ndarray:
    """The scans' numbers, the narrowest margin between the top two classes first. The `proposed` ones come last."""
    ranked = np.sort(probabilities, axis=1)
    margin = ranked[:, -1] - ranked[:, -2]
    is_proposed = np.isin(np.arange(len(groups)), proposed)
    return np.lexsort((margin, _rank_within_patient(margin, groups), is_proposed))
