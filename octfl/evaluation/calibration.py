"""Calibration: whether a model is right as often as its probabilities say."""

from dataclasses import dataclass

import numpy as np

from octfl.evaluation.cases import Answers
from octfl.evaluation.intervals import proportion
from octfl.evaluation.scores import Estimate

_BINS = 10


@dataclass(frozen=True)
class Bin:
    """The answers whose top probability is above `low` and at most `high`. `confidence` is its mean."""

    low: float
    high: float
    samples: int
    confidence: float
    accuracy: Estimate


def reliability(answers: Answers) -> list[Bin]:
    """Sort the answers into tenths by their top probability. Empty bins are left out."""
    confidence = answers.probabilities.max(axis=1)
    bin_numbers = np.digitize(confidence, np.arange(1, _BINS) / _BINS, right=True)
    bins = []
    for number in range(_BINS):
        inside = bin_numbers == number
        accuracy = proportion(answers.correct[inside], answers.patients[inside])
        if accuracy:
            mean_confidence = float(confidence[inside].mean())
            bins.append(Bin(number / _BINS, (number + 1) / _BINS, int(inside.sum()), mean_confidence, accuracy))
    return bins


def calibration_error(bins: list[Bin]) -> float:
    """The expected calibration error: the gap between confidence and accuracy, averaged over the answers."""
    return sum(b.samples * abs(b.confidence - b.accuracy.value) for b in bins) / sum(b.samples for b in bins)


def brier_score(answers: Answers) -> Estimate:
    """Estimate the mean squared distance from the one-hot label, from 0 to 2."""
    probabilities = answers.probabilities
    is_label = answers.labels[:, None] == np.arange(probabilities.shape[1])
    of_label = (probabilities * is_label).sum(axis=1)  # 0 for a class that the model lacks
    distances = (probabilities**2).sum(axis=1) - 2 * of_label + 1
    half = proportion(np.clip(distances / 2, 0, 1), answers.patients)
    assert half is not None
    return Estimate(value=2 * half.value, low=half.low and 2 * half.low, high=half.high and 2 * half.high)
