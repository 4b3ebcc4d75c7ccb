"""One answer for a volume, from those of its slices. Exports carry this module, so it needs no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import numpy as np
from scipy.special import softmax

RECORD_KEY = "volume_rule"
"""The rule's key in `model.json`."""
SUSPICIOUS_SHARE = 0.2
_HEALTHY_SLICES = 0.5
_FLOOR = 1e-3
_LEAST_HEALTHY_SLICES = 3


def most_suspicious(probabilities: np.ndarray, label: int, healthy: int | None) -> int:
    """The row of the slice that looks most like `label`, or, if that is the `healthy` class, least like it."""
    return int(probabilities[:, label].argmin() if label == healthy else probabilities[:, label].argmax())


def first_calibration(classes: int) -> np.ndarray:
    """Shape (C + 2,). The calibration before any fit, under which a volume is as sure as its slices."""
    return np.array([1, 0.5, *[0] * classes])


@dataclass(frozen=True)
class VolumeRule:
    """A volume's score for a disease is that disease's mean probability in the slices that show it most.

    Its score for the healthy class is the mean in the slices that show that class least. The scores are means of
    probabilities, so a few suspicious slices cannot outweigh the rest, however sure each of them is. Where two
    diseases score high, the rest of the diseased slices help to choose.

    Attributes:
        healthy: The number of the class that means no finding.
        offsets: Shape (C,). Added to each slice's logits, to give them the class shares of a volume's slices.
        calibration: Shape (C + 2,). The weights of the `terms`, whose sum is the volume's logits.
        share: The share of the slices that each score averages over.
    """

    healthy: int
    offsets: list[float]
    calibration: list[float]
    share: float = SUSPICIOUS_SHARE

    @staticmethod
    def of(healthy: int, log_shares: np.ndarray, calibration: np.ndarray | None = None) -> "VolumeRule":
        """The rule for a classifier that assumes those class shares. Half of all slices are taken to look healthy."""
        classes = len(log_shares)
        prior = np.where(np.arange(classes) == healthy, _HEALTHY_SLICES, (1 - _HEALTHY_SLICES) / (classes - 1))
        weights = first_calibration(classes) if calibration is None else calibration
        return VolumeRule(healthy, (np.log(prior) - log_shares).tolist(), weights.tolist())

    def _scores(self, probabilities: np.ndarray) -> np.ndarray:
        ranked = np.sort(probabilities, axis=0)
        count = ceil(self.share * len(ranked) - 1e-9)
        scores = ranked[-count:].mean(axis=0)
        scores[self.healthy] = ranked[:count, self.healthy].mean()
        return scores

    def _shortfalls(self, probabilities: np.ndarray) -> np.ndarray:
        diseases = np.delete(probabilities, self.healthy, axis=1)
        ill = diseases.sum(axis=1) + 1e-12
        means = np.average(np.log(diseases / ill[:, None] + _FLOOR), axis=0, weights=ill)
        return np.insert(means - means.max(), self.healthy, 0)

    def terms(self, probabilities: np.ndarray) -> np.ndarray:
        """Shape (C, C + 2), from the probabilities of one volume's slices, (n, C).

        The first column is the log of each class's score. The second is how far a disease's mean log-probability among
        the diseases falls short of the best one's, with each slice weighed by how diseased it looks. The others hold
        the scores on a diagonal, so that one class can outrank another where both score high.
        """
        shifted = probabilities * np.exp(self.offsets)
        shifted /= shifted.sum(axis=1, keepdims=True)
        scores = self._scores(shifted)
        return np.column_stack([np.log(scores + _FLOOR), self._shortfalls(shifted), np.diag(scores)])

    def combine(self, probabilities: np.ndarray) -> np.ndarray:
        """The volume's probabilities, (C,), from those of its slices, (n, C)."""
        return softmax(self.terms(probabilities) @ self.calibration)

    def as_record(self, classes: Sequence[str]) -> dict[str, Any]:
        """The rule as `model.json` stores it."""
        return {RECORD_KEY: asdict(self) | {"healthy": classes[self.healthy]}}

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "VolumeRule | None":
        """The rule in a model's record, if it has one. Raises KeyError, TypeError or ValueError for a damaged one."""
        stored = record.get(RECORD_KEY)
        if stored is None:
            return None
        classes = record["classes"]
        rule = VolumeRule(**stored | {"healthy": classes.index(stored["healthy"])})
        offsets = np.array(rule.offsets, dtype=float)
        calibration = np.array(rule.calibration, dtype=float)
        fits = offsets.shape == (len(classes),) and calibration.shape == (len(classes) + 2,)
        finite = np.isfinite(offsets).all() and np.isfinite(calibration).all()
        if not (fits and finite and 0 < rule.share <= 1):
            raise ValueError(stored)
        return rule


@dataclass(frozen=True)
class LeastHealthySlices:
    """The rule that `--healthy` puts in place of a model's own: the mean of the three slices least like that class."""

    healthy: int

    def combine(self, probabilities: np.ndarray) -> np.ndarray:
        """The volume's probabilities, (C,), from those of its slices, (n, C)."""
        order = np.argsort(probabilities[:, self.healthy], kind="stable")
        return probabilities[order[:_LEAST_HEALTHY_SLICES]].mean(axis=0)


def volume_probabilities(probabilities: np.ndarray, rule: VolumeRule | LeastHealthySlices | None) -> np.ndarray:
    """Shape (C,), from those of one volume's slices, (n, C): by the rule, or without one their mean.

    Training, the sites' scores, the central test set, prediction and the exports all combine slices here.
    """
    if rule is None or len(probabilities) == 1:
        return probabilities.mean(axis=0)
    return rule.combine(probabilities)


def by_case(
    probabilities: np.ndarray, cases: Sequence[np.ndarray], rule: VolumeRule | LeastHealthySlices | None
) -> np.ndarray:
    """Shape (N, C). The scans' probabilities, with the slices of each of the `cases` given those of the whole."""
    answers = probabilities.copy()
    for rows in cases:
        answers[rows] = volume_probabilities(probabilities[rows], rule)
    return answers
