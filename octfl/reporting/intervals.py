"""A model's measures, with 95% intervals that allow for one patient's scans being alike.

A measure's variance is estimated from sums over patients: for a share as by Rao and Scott (1992), and for AUROC as by
Obuchowski (1997). It gives the number of independent scans that would be as informative, and so a Wilson interval.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from octfl.reporting.summary import ClassScores, DetailedScores, Estimate
from octfl.reporting.wilson import Z, wilson


def _estimate(value: float, influence: np.ndarray, patients: np.ndarray, fewest: int) -> Estimate:
    """Give a measure its interval.

    `influence`, (N,), is each scan's part in the error. Where none varies, each of `fewest` patients counts once.
    """
    if fewest < 2:
        return Estimate(value=value, low=None, high=None)
    sums = np.bincount(np.unique(patients, return_inverse=True)[1], influence)
    variance = (sums**2).sum() * len(sums) / (len(sums) - 1)
    variance *= (stdtrit(fewest - 1, 0.975) / Z) ** 2  # for its being estimated, after Korn and Graubard (1998)
    low, high = wilson(value, min(value * (1 - value) / variance, len(influence)) if variance > 1e-24 else fewest)
    return Estimate(value=value, low=low, high=high)


def proportion(hits: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """Estimate the share of scans that are hits, or any mean of values from 0 to 1. Arrays are (N,). None if empty."""
    if not len(hits):
        return None
    share = float(hits.mean())
    return _estimate(share, (hits - share) / len(hits), patients, len(np.unique(patients)))


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compute, for each value, the share of `others` below it, with ties counting half."""
    others = np.sort(others)
    return (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / (2 * len(others))


def auroc(scores: np.ndarray, positive: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """Estimate the chance that a positive scan outscores a negative one. Arrays are (N,). None unless both occur."""
    if positive.all() or not positive.any() or not np.isfinite(scores).all():
        return None
    wins = _share_below(scores[positive], scores[~positive])
    losses = 1 - _share_below(scores[~positive], scores[positive])
    area, influence = float(wins.mean()), np.empty(len(scores))
    influence[positive], influence[~positive] = (wins - area) / len(wins), (losses - area) / len(losses)
    return _estimate(area, influence, patients, min(len(np.unique(patients[side])) for side in (positive, ~positive)))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Average independent shares, combining their intervals by variance recovery (MOVER).

    A share without an interval may lie anywhere from 0 to 1.
    """
    values = np.array([estimate.value for estimate in estimates])
    mean = float(values.mean())
    if all(estimate.low is None for estimate in estimates):
        return Estimate(value=mean, low=None, high=None)
    ends = np.array([(0, 1) if e.low is None else (e.low, e.high) for e in estimates])
    below, above = np.linalg.norm(ends - values[:, None], axis=0) / len(values)
    return Estimate(value=mean, low=max(mean - below, 0), high=min(mean + above, 1))


def by_class(
    probabilities: np.ndarray, labels: np.ndarray, patients: np.ndarray, classes: Sequence[str]
) -> DetailedScores:
    """Estimate the accuracy, and score each class against the rest.

    `probabilities` has shape (N, C). A label of C or more is a class that the model lacks, and so always gets wrong.
    """
    predicted, found = probabilities.argmax(axis=1), {}
    for c, name in enumerate(classes):
        has = labels == c
        found[name] = ClassScores(
            samples=int(has.sum()),
            patients=len(np.unique(patients[has])),
            sensitivity=proportion(predicted[has] == c, patients[has]),
            specificity=proportion(predicted[~has] != c, patients[~has]),
            auroc=auroc(probabilities[:, c], has, patients),
        )
    accuracy = proportion(predicted == labels, patients)
    assert accuracy is not None
    return DetailedScores(samples=len(labels), patients=len(np.unique(patients)), accuracy=accuracy, classes=found)
