"""A site's state during the label check. N scans, K cases, C classes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from octfl.federation.client.patients import patients_in
from octfl.methods.label_check.cases import Cases
from octfl.methods.label_check.messages import Beginning, Classifier
from octfl.methods.label_check.noise_model import Labels, NoiseFit
from octfl.methods.label_check.separation import label_separation
from octfl.methods.ridge.histograms import quantile_of
from octfl.methods.ridge.messages import opened
from octfl.methods.ridge.scans import patients_allowed
from octfl.methods.ridge.site_fit import SiteFit, SummedTargets

_SHRINK_ABOVE_LEVERAGE = 1.5
"""A scan's scores shrink once its leverage passes this multiple of the median."""
_SHIFTS = (0.0, 0.4)
_BIAS_SCALES = (0.3, 2.0)
"""The standard deviation of the biases' prior, at a site with the others' scanner and at one with its own."""


@dataclass(frozen=True)
class Models:
    """The clean and the noisy model of a site's judged labels, fitted to the same `class_log_likelihoods`."""

    class_log_likelihoods: np.ndarray
    clean: NoiseFit
    noisy: NoiseFit

    @property
    def gain(self) -> float:
        """The noisy model's log-likelihood, less the clean model's."""
        return self.noisy.log_likelihood - self.clean.log_likelihood


def within_labels(probabilities: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The probabilities, given that each label is right. A plain label gives one class all of it."""
    kept = (probabilities + 1e-12) * allowed
    return kept / kept.sum(axis=1, keepdims=True)


class SiteCheck:
    """A site's labelled scans under the latest classifier. It lives for one round, and never leaves.

    Attributes:
        fit: The ridge fit on the frozen trunk's features.
        scans: That fit's scans.
        allowed: Shape (N, C). The classes that each recorded label allows.
        recorded: Shape (N, C). Equal shares of those classes.
        class_patients: Shape (C,). The number of patients with each label.
        cases: The scans as K cases, which are what the check judges.
        separation: How well the labels separate the scans. `separation_z` is its z-score.
        shift: How far the site's mean features lie from the other sites', as a mean square.
        bias_precision: That of the prior of the site's biases, which is weaker the larger that shift is.
        judged_scans: Shape (N,). Whether enough patients, at all sites, have the scan's label.
        judged_cases: Shape (K,). The same for cases.
        labels: The labels of the judged cases. None if they are of too few patients.
        leads: Whether the first classifier rests on this site's labels more than on some others'.
        summed: The site's share of B under its latest targets.
        scores: Shape (N, C). The left-out scores.
        class_log_likelihoods: Shape (N, C). Those of each scan, up to a constant for the scan.
        logits: Shape (K, C). The cases' logits.
        models: The models of `labels`.
    """

    judged_scans: np.ndarray
    judged_cases: np.ndarray
    summed: SummedTargets
    scores: np.ndarray
    class_log_likelihoods: np.ndarray
    logits: np.ndarray
    _shrinkage: np.ndarray

    def __init__(
        self, fit: SiteFit, allowed: np.ndarray, case_numbers: np.ndarray, healthy: int | None, rng: np.random.Generator
    ) -> None:
        self.fit = fit
        self.scans = fit.scans
        self.allowed = allowed
        self.recorded = allowed / allowed.sum(axis=1, keepdims=True)
        self.class_patients = patients_allowed(allowed, fit.scans.groups)
        self.cases = Cases.of_allowed(case_numbers, allowed, healthy)
        self.separation, self.separation_z = label_separation(
            fit, self.recorded[self.cases.first_scan], self.cases.of_scan, rng
        )
        self.shift = fit.shift()
        self.bias_precision = float(np.interp(self.shift, _SHIFTS, _BIAS_SCALES)) ** -2
        self.labels: Labels | None = None
        self.leads = False
        self.models: Models | None = None

    def begin(self, request: Beginning, weight: float | None) -> None:
        """Settle which labels are judged, and take the recorded ones as targets. `weight` is None if no site leads.

        A class too small to report on by itself keeps its full weight, so that no later difference gives its sum.
        """
        self.judged_scans = (self.allowed & request.judged_classes).any(axis=1)
        self.judged_cases = self.judged_scans[self.cases.first_scan]
        first = self.cases.first_scan[self.judged_cases]
        if patients_in(self.scans.groups[first]) >= max(self.scans.min_class_count, 2):
            self.labels = Labels(self.allowed[first], self.scans.groups[first], self.cases.is_volume[self.judged_cases])
        limit = _SHRINK_ABOVE_LEVERAGE * quantile_of(request.leverage, 0.5)
        self._shrinkage = np.minimum(1, limit / self.fit.regression.leverage)[:, None]

        self.leads = weight == 1
        in_large_class = self.allowed @ (self.class_patients >= self.scans.min_class_count)
        self.summed = self.fit.sum_targets(self.recorded, np.where(in_large_class, weight or 1, 1)[:, None])

    def classify(self, classifier: Classifier) -> None:
        """Score the scans and cases with a classifier, and fit both models of the labels under it."""
        scores = self.fit.scores(opened(classifier.sums), self.summed, classifier.scale)
        self.scores = scores[:, classifier.renaming] * self._shrinkage
        logits = self.scores @ classifier.matrix
        log_shares = classifier.log_shares()
        self.class_log_likelihoods = logits - log_shares
        self.logits = self.cases.logits(logits, log_shares, classifier.case_calibration)
        if self.labels is None:
            return
        by_case = self.labels.pool_copied_labels(self.logits[self.judged_cases], self.cases.healthy) - log_shares
        clean = self.labels.fit(by_case, self.bias_precision, noisy=False)
        noisy = self.labels.fit(by_case, self.bias_precision, noisy=True)
        self.models = Models(by_case, clean, noisy)

    def diagnoses(self, posterior: np.ndarray | None = None) -> np.ndarray:
        """The cases' class probabilities, (K, C): `posterior` for the judged cases, or else what the labels allow."""
        probabilities = softmax(self.logits, axis=1)
        if self.models:
            probabilities[self.judged_cases] = self.models.clean.posterior
        diagnoses = within_labels(probabilities, self.allowed[self.cases.first_scan])
        if posterior is not None:
            diagnoses[self.judged_cases] = posterior
        return diagnoses

    def targets(self, diagnoses: np.ndarray) -> np.ndarray:
        """Each scan's target, (N, C), if the cases have those `diagnoses`."""
        return self.cases.targets(self.class_log_likelihoods, diagnoses)
