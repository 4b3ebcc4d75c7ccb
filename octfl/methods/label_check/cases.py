"""From slices to cases and back: a case's logits from its slices', and its slices' targets from its diagnosis.

N scans, K cases, C classes. A scan with a label of its own is a case of one, and passes through unchanged.
"""

from math import ceil

import numpy as np
from scipy.special import softmax

from octfl.data.cases import members
from octfl.data.records import numbered
from octfl.methods.label_check.noise_model import Parameters
from octfl.methods.ridge.calibration import label_shift
from octfl.models.volume_rule import VolumeRule, by_case, most_suspicious

# The prior of a slice of a diseased eye. The first is low on purpose: a lesion overcomes it, while a prior above the
# eye's true share of diseased slices would have the classifier find disease in healthy ones to make up the number.
_PRIOR_OWN_DISEASE = 0.25
_PRIOR_HEALTHY = 0.6
_PRIOR_OTHER_DISEASES = 0.15
_SURELY_DISEASED_SHARE = 0.1


def _slice_posteriors(class_log_likelihoods: np.ndarray, healthy: int) -> np.ndarray:
    """For each diagnosis that a case could have, the class probabilities of its n slices. Shape (C, n, C).

    This is the assumption of multiple-instance learning. A healthy eye has only healthy slices. In a diseased eye,
    the tenth of the slices that look most like the disease do show it.
    """
    slices, classes = class_log_likelihoods.shape
    identity = np.eye(classes)
    priors = np.where(identity, _PRIOR_OWN_DISEASE, _PRIOR_OTHER_DISEASES / max(classes - 2, 1))
    priors[:, healthy] = _PRIOR_HEALTHY
    posteriors = softmax(class_log_likelihoods + np.log(priors)[:, None], axis=2)
    for diagnosis in range(classes):
        certain = slices if diagnosis == healthy else ceil(_SURELY_DISEASED_SHARE * slices - 1e-9)
        likeliest_first = np.argsort(-posteriors[diagnosis, :, diagnosis], kind="stable")
        posteriors[diagnosis, likeliest_first[:certain]] = identity[diagnosis]
    return posteriors


class Cases:
    """Some scans, grouped into cases. A slice to which a person gave another label has left its case.

    Attributes:
        healthy: The class that means no finding. Without one, the slices of a case are averaged, and share its label.
        of_scan: Shape (N,). Each scan's case, numbered in order of appearance.
        first_scan: Shape (K,). Each case's first scan.
        is_volume: Shape (K,). Whether a case has several slices.
        volumes: The scans of each case that has several.
    """

    def __init__(self, case_numbers: np.ndarray, labels: np.ndarray, healthy: int | None) -> None:
        self.healthy = healthy
        self.of_scan = numbered(list(zip(case_numbers.tolist(), labels.tolist(), strict=True)))
        _, self.first_scan, sizes = np.unique(self.of_scan, return_index=True, return_counts=True)
        self.is_volume = sizes > 1
        self.volumes = members(self.of_scan)

    @staticmethod
    def of_allowed(case_numbers: np.ndarray, allowed: np.ndarray, healthy: int | None) -> "Cases":
        """The cases of scans whose labels allow those classes, (N, C)."""
        return Cases(case_numbers, np.unique(allowed, axis=0, return_inverse=True)[1], healthy)

    def slice_biases(self, targets: np.ndarray, site: Parameters) -> np.ndarray:
        """What turns each scan's class log-likelihoods into its logits at a site, (N, C).

        Slices have class shares of their own, since many of a diseased eye's are healthy.
        """
        is_slice = self.is_volume[self.of_scan]
        of_slices = label_shift(targets, is_slice.astype(float), np.ones(targets.shape[1]))
        return np.where(is_slice[:, None], of_slices, np.log(site.shares)) + site.biases

    def rule(self, log_shares: np.ndarray, calibration: np.ndarray | None) -> VolumeRule | None:
        """The volume rule for slices whose logits assume those class shares. None without a healthy class."""
        return None if self.healthy is None else VolumeRule.of(self.healthy, log_shares, calibration)

    def logits(self, logits: np.ndarray, log_shares: np.ndarray, calibration: np.ndarray | None) -> np.ndarray:
        """The cases' logits, (K, C), from the scans' `logits`. Both assume those class shares."""
        if not self.volumes:
            return logits
        rule = self.rule(log_shares, calibration)
        probabilities = by_case(softmax(logits, axis=1), self.volumes, rule)[self.first_scan]
        pooled = np.log(probabilities + 1e-6)
        if rule:  # a rule's probabilities assume equal class shares
            pooled += log_shares
        return np.where(self.is_volume[:, None], pooled, logits[self.first_scan])

    def targets(self, class_log_likelihoods: np.ndarray, diagnoses: np.ndarray) -> np.ndarray:
        """Each scan's class probabilities, (N, C).

        Args:
            class_log_likelihoods: Shape (N, C). Those of each scan, up to a constant for the scan.
            diagnoses: Shape (K, C). Each case's class probabilities.
        """
        targets = diagnoses[self.of_scan]
        if self.healthy is None:
            return targets
        for rows in self.volumes:
            posteriors = _slice_posteriors(class_log_likelihoods[rows], self.healthy)
            targets[rows] = np.tensordot(targets[rows[0]], posteriors, 1)
        return targets

    def drivers(self, class_log_likelihoods: np.ndarray, case_classes: np.ndarray) -> np.ndarray:
        """For each scan, (N,), the slice of its case that matters most if the cases are of `case_classes`, (K,)."""
        drivers = np.arange(len(class_log_likelihoods))
        for rows in self.volumes:
            probabilities = softmax(class_log_likelihoods[rows], axis=1)
            label = case_classes[self.of_scan[rows[0]]]
            drivers[rows] = rows[most_suspicious(probabilities, label, self.healthy)]
        return drivers
