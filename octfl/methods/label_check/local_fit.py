"""What a site computes and keeps during the label check. It all stays in `site.scratch`."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from octfl.federation.client.gate import Aggregate
from octfl.federation.protocol.scatter import Scatter
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.messages import BINS, ByClass, Classifier, Derivatives, bin_of, quantile_of
from octfl.methods.label_check.noise_model import Labels, NoiseFit
from octfl.methods.label_check.ridge import LeavePatientOut, eigenpairs, patient_weights, second_moments

_FAMILIAR_UP_TO = 1.5


def _effective_counts(targets: np.ndarray) -> np.ndarray:
    """Shape (C,). No more than the weights' sum, nor than the number of equal weights that would be as diffuse."""
    mass = targets.sum(axis=0)
    return np.minimum(mass, mass**2 / np.maximum((targets**2).sum(axis=0), 1e-300))


class Scans:
    """A site's N labelled scans, without those that a person excluded.

    Attributes:
        numbers: Their places among all of the site's scans.
        shared: Those that go into sums: always the same ones, and none of a class too small to report. Were some scans
            in one sum and not in another, subtracting the two would give their features away.
        judged: Those whose label enough patients have, at all sites, to say what it looks like.
    """

    def __init__(self, numbers: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int, least: int) -> None:
        self.numbers, self.labels, self.least = numbers, labels, least
        self.groups = np.unique(groups, return_inverse=True)[1]
        self.one_hot = one_hot(labels, classes)
        self.weights = patient_weights(self.groups)
        self.shared = np.bincount(labels, minlength=classes)[labels] >= least
        self.judged = np.ones(len(labels), dtype=bool)

    @cached_property
    def judged_labels(self) -> Labels:
        """The labels of the judged scans."""
        return Labels(self.labels[self.judged], self.groups[self.judged], self.one_hot.shape[1])

    def reportable(self, targets: np.ndarray) -> np.ndarray:
        """Shape (N, C). The class weights of the shared scans.

        The weight of a class too small to report moves to the others, so that it cannot be had as a remainder.
        """
        targets = targets * self.shared[:, None]
        while (few := targets.any(axis=0) & (_effective_counts(targets) < self.least - 1e-6)).any():
            targets = (targets + 1e-12 * targets.any(axis=0) * self.shared[:, None]) * ~few
            targets /= np.maximum(targets.sum(axis=1, keepdims=True), 1e-300)
        return targets

    def by_class(self, values: np.ndarray, reportable: np.ndarray) -> ByClass:
        """The rows of `values`, one for each class, for the classes that have weight in `reportable`."""
        counts = _effective_counts(reportable).round(4)
        return {c: Aggregate(count=count, values=values[c]) for c, count in enumerate(counts) if count}

    def share_moments(self, x: np.ndarray) -> tuple[np.ndarray, Scatter | None]:
        """The shared scans' Σ w·xxᵀ, and as much of it as may leave."""
        weights, count = self.weights * self.shared, int(self.shared.sum())
        moments = second_moments(x, weights)
        if not count:
            return moments, None
        return moments, Scatter.cut(*eigenpairs(x, weights, moments), np.diag(moments), count, len(moments))

    def share_derivatives(self, gradient: np.ndarray, hessian: np.ndarray) -> Derivatives:
        """The calibration's derivatives over the shared scans, as a reply."""
        count = self.shared.sum()
        return Derivatives(
            gradient=Aggregate(count=count, values=gradient), hessian=Aggregate(count=count, values=hessian)
        )

    def patients(self, reportable: np.ndarray) -> ByClass:
        """The number of patients in each class. One with scans of several counts for each in proportion."""
        return self.by_class((self.weights**2 @ reportable)[:, None], reportable)


@dataclass
class Start:
    """A site's side of one start.

    Attributes:
        anchor: Whether this start begins by taking the site's labels as right.
        trust: The weight of the site's targets in B.
        targets: Shape (N, C). Each scan's class weights.
        sent: Shape (D, C). The share of B that left the site.
        scores: Shape (N, C). Under the latest B. None until that B has arrived.
        fit: The latest noisy model.
    """

    anchor: bool
    trust: float
    targets: np.ndarray
    sent: np.ndarray
    scores: np.ndarray | None = None
    fit: NoiseFit | None = None


@dataclass
class LocalFit:
    """A site's scans under each start's classifier.

    Attributes:
        others: Σ w·xxᵀ of the other sites.
        separation: The bin that says how far apart the site's classes lie.
        separation_z: The z-score of that distance among shuffled labels.
        usual_leverage: The median at the other sites.
        tempering: Shape (N, 1). Shrinks the scores of scans unlike all others.
    """

    scans: Scans
    ridge: LeavePatientOut
    others: np.ndarray
    separation: int = -1
    separation_z: float | None = None
    usual_leverage: float = 1
    tempering: np.ndarray | float = 1
    starts: dict[int, Start] = field(default_factory=dict)

    def leverage_histogram(self) -> np.ndarray:
        """Count the shared scans by their leverage."""
        return np.bincount(bin_of(self.ridge.leverage[self.scans.shared]), minlength=BINS)

    def begin(self, leverage: np.ndarray, anchors: list[bool], doubted: float) -> list[ByClass]:
        """Begin each start from the recorded labels, and return the site's shares of B."""
        self.usual_leverage = quantile_of(leverage - self.leverage_histogram(), 0.5)
        self.tempering = np.minimum(1, _FAMILIAR_UP_TO * quantile_of(leverage, 0.5) / self.ridge.leverage)[:, None]
        labels, sums = self.scans.one_hot, []
        for k, anchor in enumerate(anchors):
            self.starts[k] = Start(anchor, 1, labels, np.empty(0))
            sums.append(self.retarget(self.starts[k], labels, 1 if anchor else doubted))
        return sums

    def retarget(self, start: Start, targets: np.ndarray, trust: float = 1) -> ByClass:
        """Give a start new targets, and return the site's share of B."""
        reportable = self.scans.reportable(targets)
        start.targets, start.trust, start.scores = targets, trust, None
        start.sent = trust * self.ridge.sums(reportable)
        return self.scans.by_class(start.sent.T, reportable)

    def score(self, classifier: Classifier) -> np.ndarray:
        """Shape (N, C). The scans' scores under a start's classifier, each without its own patient."""
        start, renaming = self.starts[classifier.start], classifier.renaming
        if start.scores is None:
            others = (classifier.sums - start.sent) * classifier.scale
            scores = self.ridge.scores(others, start.targets * start.trust * classifier.scale)
            start.scores = scores[:, renaming] * self.tempering
            start.targets = start.targets[:, renaming]
        return start.scores
