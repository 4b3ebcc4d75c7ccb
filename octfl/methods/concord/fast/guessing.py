"""How far guesses for unlabelled scans count, and the proposals and the list to grade that follow from them."""

import numpy as np

REFITS = 2
GUESS_WEIGHT = 0.1
"""What a guessed scan weighs in the fit, beside a labelled one. At full weight, guesses swamp the rare classes."""
_SURE, _MOST_PROPOSED = 0.9, 1000


def _turns(cost: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each scan's rank by `cost` among its patient's. Those are alike, so each patient has a turn before a second."""
    order, turns = np.lexsort((cost, groups)), np.empty(len(groups), dtype=np.int64)
    turns[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return turns


def surest(probabilities: np.ndarray, groups: np.ndarray, familiar: np.ndarray) -> np.ndarray:
    """The numbers of the `familiar` scans whose top class is sure enough to propose, in turns, surest first.

    The model is as sure of another scanner's scans, and wrong far more often.
    """
    top = probabilities.max(axis=1) * familiar
    order = np.lexsort((-top, _turns(-top, groups)))
    return order[top[order] >= _SURE][:_MOST_PROPOSED]


def grading_order(probabilities: np.ndarray, groups: np.ndarray, proposed: np.ndarray) -> np.ndarray:
    """The scans' numbers, in turns, narrowest margin between two classes first. The `proposed` come last."""
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    margin = first - second
    return np.lexsort((margin, _turns(margin, groups), np.isin(np.arange(len(groups)), proposed)))
