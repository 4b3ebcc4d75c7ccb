"""The two models of one site's labels: the clean model, in which they are right, and the noisy one.

With p_c the classifier's probability that a scan is of class c, its label has the likelihood Σ_c p_c·T[label, c], for
a noise matrix T. The clean model fixes T near the identity, and the noisy model estimates it.

A patient's scans are not independent. Each patient follows one of three patterns, whose shares each site estimates:

0. each scan has a class and a label of its own;
1. the scans have one class, and each was labelled on its own;
2. the scans have one class and were labelled together, so that all are right or all are wrong.

A case of several slices counts here as one scan. Both models are fitted by expectation-maximisation, along with the
site's class shares.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln, softmax

from octfl.methods.common.vectors import one_hot
from octfl.methods.ridge.calibration import PSEUDO_COUNT

_CLEAN_RANDOM_SHARE = 0.02
"""The share of labels that even the clean model takes to be drawn at random."""
_INITIAL_RANDOM_SHARE = 0.4
"""The same share in the noise matrix from which the noisy model's fit starts."""
_MOST_SCANS_PER_PATIENT = 4
_MOST_ITERATIONS = 30
_TOLERANCE = 0.05
_INDEPENDENCE = 0.3
"""A patient's n scans of one class carry as much evidence as n to this power of independent scans."""
_FEWEST_SCANS_OF_A_VOLUME = 10
_DISEASED_SHARE_OF_A_VOLUME = 0.15
_HEALTHY_SHARE_OF_A_VOLUME = 0.5
_CONCENTRATIONS = np.array([3.0, 10, 30, 100, 1000])


@dataclass(frozen=True)
class NoiseFit:
    """A model of a site's labels, fitted to them.

    Attributes:
        log_likelihood: The labels' log-likelihood. An estimated noise matrix is integrated out.
        posterior: Shape (N, C). The probabilities of each scan's true class, given the images and the labels.
        counts: Shape (C, C). The expected number of labellings by recorded label (rows) and true class (columns).
        prior: Shape (N, C). The probabilities of each scan's true class, given its image alone.
    """

    log_likelihood: float
    posterior: np.ndarray
    counts: np.ndarray
    prior: np.ndarray


def symmetric_matrix(classes: int, rate: float) -> np.ndarray:
    """The noise matrix that makes every mistake equally often."""
    return np.where(np.eye(classes), 1 - rate, rate / (classes - 1))


def estimate_matrix(counts: np.ndarray) -> tuple[np.ndarray, float]:
    """Estimate the noise matrix from `counts`. Also returns the penalty for its parameters, in log-likelihood.

    Each column has a Dirichlet prior centred on symmetric noise, whose concentration is chosen by empirical Bayes. So
    scattered mistakes cost hardly more than one parameter, and an unseen mistake is not taken for impossible. The
    penalty is Cheeseman and Stutz's: the counts' log-likelihood at the estimate, less their log marginal likelihood.
    """
    rate = (counts.sum() - np.trace(counts) + 1) / (counts.sum() + 2)
    priors = _CONCENTRATIONS[:, None, None] * symmetric_matrix(len(counts), rate)
    concentrations = _CONCENTRATIONS[:, None]
    by_cell = gammaln(priors + counts) - gammaln(priors)
    by_column = gammaln(concentrations + counts.sum(axis=0)) - gammaln(concentrations)
    log_marginals = by_cell.sum(axis=(1, 2)) - by_column.sum(axis=1)
    matrix = counts + priors[log_marginals.argmax()]
    matrix /= matrix.sum(axis=0)
    return matrix, float(np.vdot(counts, np.log(matrix)) - log_marginals.max())


def _normalised(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row over its sum, and the logs of those sums."""
    sums = rows @ np.ones(rows.shape[1])
    return rows / sums[:, None], np.log(sums)


class Labels:
    """A site's N labels and their P patients, to which the two models are fitted.

    Attributes:
        labels: Shape (N,).
        patients: P.
        weights: Shape (N,). A patient counts as at most four scans, so that one odd volume cannot accuse a site.
    """

    def __init__(
        self, labels: np.ndarray, groups: np.ndarray, classes: int, is_volume: np.ndarray | None = None
    ) -> None:
        """`is_volume` marks the entries that stand for a case of several slices."""
        _, self._patient, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self.labels = labels
        self.patients = len(sizes)
        self.weights = np.minimum(1, _MOST_SCANS_PER_PATIENT / sizes)[self._patient]
        self._one_hot = one_hot(labels, classes)
        self._has_several_scans = sizes > 1
        self._mean_by_patient = csr_array((1 / sizes[self._patient], (self._patient, np.arange(len(labels)))))

        label_shares = self._mean_by_patient @ self._one_hot
        capped_sizes = np.minimum(sizes, _MOST_SCANS_PER_PATIENT)[:, None]
        self._label_counts = label_shares * capped_sizes
        self._effective_sizes = capped_sizes**_INDEPENDENCE
        self._commonest_label = label_shares.argmax(axis=1)
        self._distinct_labels = np.count_nonzero(label_shares, axis=1)
        self._possible_volumes = self._find_possible_volumes(classes, is_volume)

    def _find_possible_volumes(self, classes: int, is_volume: np.ndarray | None) -> list[np.ndarray]:
        """Sets of many single scans with one patient and one label, if the patient has at most a label for each eye."""
        keys = self._patient * classes + self.labels
        order = np.argsort(keys, kind="stable")
        sets = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        if is_volume is not None:
            sets = [rows[~is_volume[rows]] for rows in sets]
        one_label_per_eye = self._distinct_labels[self._patient] <= min(2, classes - 1)
        return [rows for rows in sets if len(rows) >= _FEWEST_SCANS_OF_A_VOLUME and one_label_per_eye[rows[0]]]

    def pool_copied_labels(self, logits: np.ndarray, healthy: int | None) -> np.ndarray:
        """The logits, with those of an undeclared volume replaced by the mean of the slices that support its label.

        Many scans of one patient with one label can be an eye whose diagnosis was copied to each slice. Nothing says
        that they are a case, so they are pooled only if enough slices are predicted to have that label: a few for a
        disease, and half for the `healthy` class.
        """
        logits = logits.copy()
        for rows in self._possible_volumes:
            own = logits[rows]
            label = self.labels[rows[0]]
            share = _HEALTHY_SHARE_OF_A_VOLUME if label == healthy else _DISEASED_SHARE_OF_A_VOLUME
            margins = own[:, label] - np.delete(own, label, axis=1).max(axis=1)
            supporting = np.argsort(margins)[-round(share * len(rows)) :]
            if margins[supporting].min() > 0:
                logits[rows] = own[supporting].mean(axis=0)
        return logits

    def _expectation(
        self, scan_priors: np.ndarray, patient_priors: np.ndarray, matrix: np.ndarray, pattern_shares: np.ndarray
    ) -> tuple[NoiseFit, np.ndarray]:
        """The E-step. Also returns each patient's probabilities of the three patterns, (P, 3)."""
        # The posterior of the class, and the labels' log-likelihood, under each pattern.
        independent, scan_log_likelihoods = _normalised(scan_priors * matrix[self.labels])
        one_class, one_class_log_likelihoods = _normalised(patient_priors * np.exp(self._label_counts @ np.log(matrix)))
        one_label, one_label_log_likelihoods = _normalised(patient_priors * matrix[self._commonest_label])
        independent_log_likelihoods = np.bincount(self._patient, self.weights * scan_log_likelihoods)

        by_pattern = [independent_log_likelihoods, one_class_log_likelihoods, one_label_log_likelihoods]
        joint = np.exp(np.column_stack(by_pattern)) * pattern_shares
        joint[:, 2] *= self._distinct_labels == 1
        patterns, patient_log_likelihoods = _normalised(joint)

        independent = independent * patterns[self._patient, :1]
        one_class = one_class * patterns[:, 1:2]
        one_label = one_label * patterns[:, 2:]
        counts = (
            (self._one_hot.T * self.weights) @ independent
            + self._label_counts.T @ one_class
            + (self._label_counts > 0).T @ one_label
        )
        posterior = independent + (one_class + one_label)[self._patient]
        return NoiseFit(float(patient_log_likelihoods.sum()), posterior, counts, scan_priors), patterns

    def fit(self, class_log_likelihoods: np.ndarray, *, noisy: bool) -> NoiseFit:
        """Fit the noisy model, or the clean one.

        Args:
            class_log_likelihoods: Shape (N, C). Those of each scan, up to a constant for the scan.
        """
        classes = class_log_likelihoods.shape[1]
        by_patient = self._mean_by_patient @ class_log_likelihoods * self._effective_sizes
        scan_likelihoods = softmax(class_log_likelihoods, axis=1) + 1e-12
        patient_likelihoods = softmax(by_patient, axis=1) + 1e-12

        class_counts = self.weights @ (scan_likelihoods if noisy else self._one_hot) + PSEUDO_COUNT
        random_share = _INITIAL_RANDOM_SHARE if noisy else _CLEAN_RANDOM_SHARE
        matrix = symmetric_matrix(classes, random_share * (1 - 1 / classes))
        pattern_shares = np.full(3, 1 / 3)
        penalty = 0.0
        previous = -np.inf
        for _ in range(_MOST_ITERATIONS):
            scan_priors = _normalised(scan_likelihoods * class_counts)[0]
            patient_priors = _normalised(patient_likelihoods * class_counts)[0]
            fit, patterns = self._expectation(scan_priors, patient_priors, matrix, pattern_shares)
            result = replace(fit, log_likelihood=fit.log_likelihood - penalty)
            if abs(fit.log_likelihood - previous) < _TOLERANCE:
                break
            previous = fit.log_likelihood
            pattern_shares = (self._has_several_scans @ patterns + 1) / (self._has_several_scans.sum() + 3)
            class_counts = self.weights @ fit.posterior + PSEUDO_COUNT
            if noisy:
                matrix, penalty = estimate_matrix(fit.counts)
        return result
