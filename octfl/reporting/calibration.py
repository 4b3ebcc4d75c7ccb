"""Calibration: whether a model is right as often as its probabilities say."""

from dataclasses import dataclass

import numpy as np

from octfl.reporting.intervals import proportion
from octfl.reporting.summary import Estimate

_BINS = 10


@dataclass(frozen=True)
class Bin:
    """The answers whose top probability is above `low` and at most `high`. `confidence` is its mean."""

    low: float
    high: float
    samples: int
    confidence: float
    accuracy: Estimate


def reliability(probabilities: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> list[Bin]:
    """Sort the answers into tenths by their top probability. `probabilities` is (N, C). Empty bins are left out."""
    confidence, hits = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    numbers, bins = np.digitize(confidence, np.arange(1, _BINS) / _BINS, right=True), []
    for number in range(_BINS):
        inside = numbers == number
        if accuracy := proportion(hits[inside], patients[inside]):
            edges = number / _BINS, (number + 1) / _BINS
            bins.append(Bin(*edges, int(inside.sum()), float(confidence[inside].mean()), accuracy))
    return bins


def calibration_error(bins: list[Bin]) -> float:
    """The expected calibration error: the gap between confidence and accuracy, averaged over the answers."""
    return sum(b.samples * abs(b.confidence - b.accuracy.value) for b in bins) / sum(b.samples for b in bins)


def brier_score(probabilities: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Estimate:
    """Estimate the mean squared distance from the one-hot label, from 0 to 2. A label of C or more gets no weight."""
    padded = np.pad(probabilities, ((0, 0), (0, 1)))
    own = padded[np.arange(len(labels)), np.minimum(labels, probabilities.shape[1])]
    half = proportion(np.clip(((probabilities**2).sum(axis=1) - 2 * own + 1) / 2, 0, 1), patients)
    assert half is not None
    return Estimate(value=2 * half.value, low=half.low and 2 * half.low, high=half.high and 2 * half.high)
