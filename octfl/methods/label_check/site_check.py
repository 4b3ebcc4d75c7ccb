"""A site's state during the label check. N scans, K cases, C classes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from octfl.federation.client.patients import patients_by_class
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.cases import Cases
from octfl.methods.label_check.messages import Classifier, Starts
from octfl.methods.label_check.noise_model import Labels, NoiseFit
from octfl.methods.ridge.histograms import quantile_of
from octfl.methods.ridge.site_fit import SiteFit, SummedTargets

_WEIGHT_OF_NON_ANCHORS = 0.05
_SHRINK_ABOVE_LEVERAGE = 1.5
"""A scan's scores shrink once its leverage passes this multiple of the median."""


@dataclass
class Start:
    """A site's side of one start.

    Attributes:
        anchor: Whether this start begins by taking the site's labels as right.
        full_weight: Whether the site's targets count in full. Those of a site that is no anchor do not, at first.
        targets: Shape (N, C). Each scan's target.
        diagnoses: Shape (K, C). Each case's class probabilities, from which the targets follow.
        summed: The site's share of B under those targets.
        scores: Shape (N, C). The left-out scores. None until the pooled B for these targets has arrived.
        noise_fit: The latest fit of the noisy model.
        class_log_likelihoods: Shape (N, C). Each scan's latest ones, up to a constant for the scan.
    """

    anchor: bool
    full_weight: bool
    targets: np.ndarray
    diagnoses: np.ndarray
    summed: SummedTargets
    scores: np.ndarray | None = None
    noise_fit: NoiseFit | None = None
    class_log_likelihoods: np.ndarray = field(init=False)


class SiteCheck:
    """A site's labelled scans under each start's classifier. It lives for one round, and never leaves.

    Attributes:
        fit: The ridge fit on the frozen trunk's features.
        scans: That fit's scans.
        labels: Shape (N,). Their recorded labels, which `one_hot`, (N, C), encodes.
        class_patients: Shape (C,). The number of patients with each label.
        cases: The scans as K cases, which are what the check judges.
        separation_bin: The histogram bin of the site's class separation, or -1 if it shares no scan.
        separation_z: The z-score of that separation among shuffled labels.
        judged_scans: Shape (N,). Whether enough patients, at all sites, have the scan's label.
        usual_leverage: The median leverage at the other sites.
        starts: The starts, by number.
    """

    judged_scans: np.ndarray
    usual_leverage: float
    _shrinkage: np.ndarray

    def __init__(self, fit: SiteFit, labels: np.ndarray, classes: int, cases: Cases) -> None:
        self.fit = fit
        self.scans = fit.scans
        self.labels = labels
        self.one_hot = one_hot(labels, classes)
        self.class_patients = patients_by_class(labels, fit.scans.groups, classes)
        self.cases = cases
        self.separation_bin = -1
        self.separation_z: float | None = None
        self.starts: dict[int, Start] = {}

    def begin(self, request: Starts, trusted: bool) -> None:
        """Begin each start, with the recorded labels as its targets.

        Start 0 weighs all sites alike, so comparing another start with it gives that start's anchors' sums even under
        masks. An anchor's extra weight therefore goes only to the classes that it could report on by itself.
        """
        self.judged_scans = request.judged_classes[self.labels]
        self.usual_leverage = quantile_of(request.leverage - self.fit.leverage_histogram(), 0.5)
        limit = _SHRINK_ABOVE_LEVERAGE * quantile_of(request.leverage, 0.5)
        self._shrinkage = np.minimum(1, limit / self.fit.regression.leverage)[:, None]

        in_large_class = (self.class_patients >= self.scans.min_class_count)[self.labels]
        anchor_weights = np.where(in_large_class, 1, _WEIGHT_OF_NON_ANCHORS)[:, None]
        for number, (lowest, highest) in enumerate(request.anchors):
            anchor = trusted or lowest <= self.separation_bin <= highest
            if not anchor:
                summed = self.fit.sum_targets(self.one_hot, site_weight=_WEIGHT_OF_NON_ANCHORS)
            elif number == 0:
                summed = self.fit.sum_targets(self.one_hot)
            else:
                summed = self.fit.sum_targets(self.one_hot, scan_weights=anchor_weights)
            self.starts[number] = Start(anchor, anchor, self.one_hot, self.diagnoses(), summed)

    @cached_property
    def judged_cases(self) -> np.ndarray:
        """Whether each case is judged. Shape (K,)."""
        return self.judged_scans[self.cases.first_scan]

    @cached_property
    def judged_labels(self) -> Labels:
        """The labels of the judged cases, for the noise models."""
        first = self.cases.first_scan[self.judged_cases]
        is_volume = self.cases.is_volume[self.judged_cases]
        return Labels(self.labels[first], self.scans.groups[first], self.one_hot.shape[1], is_volume)

    def diagnoses(self, posterior: np.ndarray | None = None) -> np.ndarray:
        """The cases' recorded labels, (K, C), with `posterior` in their place for the judged cases if it is given."""
        diagnoses = self.one_hot[self.cases.first_scan]
        if posterior is not None:
            diagnoses[self.judged_cases] = posterior
        return diagnoses

    def scores(self, classifier: Classifier) -> np.ndarray:
        """The left-out scores under a start's classifier, (N, C), shrunk for scans of high leverage.

        The first call after new targets also applies the classifier's renaming to those targets.
        """
        start = self.starts[classifier.start]
        if start.scores is None:
            scores = self.fit.scores(classifier.unsealed_sums(), start.summed, classifier.scale)
            start.scores = scores[:, classifier.renaming] * self._shrinkage
            start.targets = start.targets[:, classifier.renaming]
            start.diagnoses = start.diagnoses[:, classifier.renaming]
        return start.scores

    def classify(self, classifier: Classifier) -> np.ndarray:
        """Update a start's class log-likelihoods from its classifier, and return the cases' logits, (K, C)."""
        logits = self.scores(classifier) @ classifier.matrix
        log_shares = np.log(classifier.class_shares())
        self.starts[classifier.start].class_log_likelihoods = logits - log_shares
        return self.cases.logits(logits, log_shares, classifier.case_calibration)

    def update_targets(self, start: Start, posterior: np.ndarray | None = None) -> None:
        """Give a start the targets that follow from `posterior`, or without it from the recorded labels."""
        start.diagnoses = self.diagnoses(posterior)
        start.targets = self.cases.targets(start.class_log_likelihoods, start.diagnoses)
        start.summed = self.fit.sum_targets(start.targets)
        start.full_weight = True
        start.scores = None
