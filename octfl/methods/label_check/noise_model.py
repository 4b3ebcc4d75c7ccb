"""The two models of one site's labels: the clean model, in which they are right, and the noisy one.

With p_c the classifier's probability that a scan is of class c, its label has the likelihood Σ_c p_c·T[label, c], for
a noise matrix T. The clean model fixes T near the identity, and the noisy model estimates it. A coarse label adds up
the rows of its classes.

A scanner shifts all of a site's scores, so both models add biases of the site's own to the classifier's logits. Only
the differences between a site's own scans then speak about its labels.

A patient's scans are not independent. Each patient follows one of three patterns, whose shares each site estimates:

0. each scan has a class and a label of its own;
1. the scans have one class, and each was labelled on its own;
2. the scans have one class and were labelled together, so that all are right or all are wrong.

A case of several slices counts here as one scan. Both models are fitted by expectation-maximisation.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln, softmax

from octfl.methods.common.vectors import one_hot
from octfl.methods.ridge.calibration import PSEUDO_COUNT

_CLEAN_RANDOM_SHARE = 0.02
"""The share of labels that even the clean model takes to be drawn at random."""
_INITIAL_RANDOM_SHARE = 0.4
"""The same share in the noise matrix from which the noisy model's fit starts."""
_MISLEADING_SHARE = 0.01
"""The share of scans whose scores say nothing of their class, however sure they look."""
_MOST_SCANS_PER_PATIENT = 4
_MOST_ITERATIONS = 12
_TOLERANCE = 0.05
_LONGEST_BIAS_STEP = 1.5
_INDEPENDENCE = 0.3
"""A patient's n scans of one class carry as much evidence as n to this power of independent scans."""
_FEWEST_SCANS_OF_A_VOLUME = 10
_DISEASED_SHARE_OF_A_VOLUME = 0.15
_HEALTHY_SHARE_OF_A_VOLUME = 0.5
_CONCENTRATIONS = np.array([3.0, 10, 30, 100, 1000])


@dataclass(frozen=True)
class Parameters:
    """What a model says of a site.

    Attributes:
        matrix: Shape (C, C). The noise matrix T, by recorded class (rows) and true class (columns).
        penalty: What estimating that matrix costs in log-likelihood.
        shares: Shape (C,). The shares of the true classes.
        biases: Shape (C,). What the site's scanner adds to each class's log-likelihood.
        patterns: Shape (3,). The shares of the patients' patterns.
    """

    matrix: np.ndarray
    penalty: float
    shares: np.ndarray
    biases: np.ndarray
    patterns: np.ndarray


@dataclass(frozen=True)
class NoiseFit:
    """A model of a site's labels, fitted to them.

    Attributes:
        log_likelihood: The labels' log-likelihood, less the penalties for the parameters.
        prior: Shape (N, C). The probabilities of each scan's true class, given its image alone.
        posterior: Shape (N, C). The same, given the images and the labels.
        explained: Shape (N, C). The part of the posterior in which the scan's scores were not misleading. The biases
            and the calibration are fitted to it.
        counts: Shape (C, C). The expected number of labellings by recorded class (rows) and true class (columns).
        patterns: Shape (P, 3). Each patient's probabilities of the three patterns.
    """

    parameters: Parameters
    log_likelihood: float
    prior: np.ndarray
    posterior: np.ndarray
    explained: np.ndarray
    counts: np.ndarray
    patterns: np.ndarray

    @property
    def noise_rate(self) -> float:
        """The estimated share of wrong labels."""
        return float(1 - np.trace(self.counts) / self.counts.sum())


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


def _shares(counts: np.ndarray) -> np.ndarray:
    return (counts + PSEUDO_COUNT) / (counts + PSEUDO_COUNT).sum()


class Labels:
    """A site's N labels and their P patients, to which the two models are fitted.

    Attributes:
        allowed: Shape (N, C). The classes that each label allows.
        patients: P.
        weights: Shape (N,). A patient counts as at most four scans, so that one odd volume cannot accuse a site.
    """

    def __init__(self, allowed: np.ndarray, groups: np.ndarray, is_volume: np.ndarray | None = None) -> None:
        """`is_volume` marks the entries that stand for a case of several slices."""
        _, self._patient, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self._words, self._word = np.unique(allowed, axis=0, return_inverse=True)  # the distinct labels
        self.allowed = allowed
        self.patients = len(sizes)
        self.weights = np.minimum(1, _MOST_SCANS_PER_PATIENT / sizes)[self._patient]
        self._bias_weights = sizes[self._patient] ** -0.5
        self._one_hot = one_hot(self._word, len(self._words))
        self._has_several_scans = sizes > 1
        self._mean_by_patient = csr_array((1 / sizes[self._patient], (self._patient, np.arange(len(allowed)))))

        word_shares = self._mean_by_patient @ self._one_hot
        capped_sizes = np.minimum(sizes, _MOST_SCANS_PER_PATIENT)[:, None]
        self._word_counts = word_shares * capped_sizes
        self._effective_sizes = capped_sizes**_INDEPENDENCE
        self._commonest_word = word_shares.argmax(axis=1)
        self._distinct_words = np.count_nonzero(word_shares, axis=1)
        self._possible_volumes = self._find_possible_volumes(is_volume)

    def _find_possible_volumes(self, is_volume: np.ndarray | None) -> list[np.ndarray]:
        """Sets of many single scans with one patient and one label, if the patient has at most a label for each eye."""
        keys = self._patient * len(self._words) + self._word
        order = np.argsort(keys, kind="stable")
        sets = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        if is_volume is not None:
            sets = [rows[~is_volume[rows]] for rows in sets]
        one_label_per_eye = self._distinct_words[self._patient] <= min(2, self.allowed.shape[1] - 1)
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
            label = self.allowed[rows[0]]
            is_healthy = healthy is not None and label[healthy]
            share = _HEALTHY_SHARE_OF_A_VOLUME if is_healthy else _DISEASED_SHARE_OF_A_VOLUME
            margins = own[:, label].max(axis=1) - own[:, ~label].max(axis=1, initial=-np.inf)
            supporting = np.argsort(margins)[-round(share * len(rows)) :]
            if margins[supporting].min() > 0:
                logits[rows] = own[supporting].mean(axis=0)
        return logits

    def table(self, posterior: np.ndarray) -> np.ndarray:
        """The expected number of scans by recorded class (rows) and true class (columns).

        A coarse label counts as right for each of its classes, and otherwise as equal shares of them.
        """
        right = (posterior * self.allowed).sum(axis=0)
        return np.diag(right) + _normalised(self.allowed)[0].T @ (posterior * ~self.allowed)

    def expectation(self, class_log_likelihoods: np.ndarray, parameters: Parameters) -> NoiseFit:
        """The E-step: what follows for each scan from these parameters."""
        shifted = class_log_likelihoods + parameters.biases
        log_shares = np.log(parameters.shares)
        misleading = _MISLEADING_SHARE * parameters.shares
        scan_priors = (1 - _MISLEADING_SHARE) * softmax(shifted + log_shares, axis=1) + misleading
        by_patient = self._mean_by_patient @ shifted * self._effective_sizes
        patient_priors = (1 - _MISLEADING_SHARE) * softmax(by_patient + log_shares, axis=1) + misleading
        by_word = self._words @ parameters.matrix

        # The posterior of the class, and the labels' log-likelihood, under each pattern.
        independent, scan_log_likelihoods = _normalised(scan_priors * by_word[self._word])
        one_class, one_class_log_likelihoods = _normalised(patient_priors * np.exp(self._word_counts @ np.log(by_word)))
        one_label, one_label_log_likelihoods = _normalised(patient_priors * by_word[self._commonest_word])
        independent_log_likelihoods = np.bincount(self._patient, self.weights * scan_log_likelihoods)

        by_pattern = [independent_log_likelihoods, one_class_log_likelihoods, one_label_log_likelihoods]
        joint = np.exp(np.column_stack(by_pattern)) * parameters.patterns
        joint[:, 2] *= self._distinct_words == 1
        patterns, patient_log_likelihoods = _normalised(joint)

        independent = independent * patterns[self._patient, :1]
        one_class = one_class * patterns[:, 1:2]
        one_label = one_label * patterns[:, 2:]
        word_counts = (
            (self._one_hot.T * self.weights) @ independent
            + self._word_counts.T @ one_class
            + (self._word_counts > 0).T @ one_label
        )
        posterior = independent + (one_class + one_label)[self._patient]
        return NoiseFit(
            parameters=parameters,
            log_likelihood=float(patient_log_likelihoods.sum()) - parameters.penalty,
            prior=scan_priors,
            posterior=posterior,
            explained=posterior * (1 - misleading / scan_priors),
            counts=self._words.T @ (word_counts / by_word) * parameters.matrix,
            patterns=patterns,
        )

    def _maximisation(
        self, class_log_likelihoods: np.ndarray, fit: NoiseFit, bias_precision: float, noisy: bool
    ) -> Parameters:
        """The M-step. The biases take one Newton step, under a normal prior about zero."""
        old = fit.parameters
        shares = _shares(self.weights @ fit.posterior)
        predicted = softmax(class_log_likelihoods + old.biases + np.log(shares), axis=1)
        weights = self._bias_weights * fit.explained.sum(axis=1)
        gradient = weights @ predicted - self._bias_weights @ fit.explained + bias_precision * old.biases
        hessian = np.diag(weights @ predicted + bias_precision) - (predicted.T * weights) @ predicted
        step = np.linalg.solve(hessian, gradient)
        biases = old.biases - step / max(1, np.abs(step).max() / _LONGEST_BIAS_STEP)
        matrix, penalty = estimate_matrix(fit.counts) if noisy else (old.matrix, 0)
        return Parameters(
            matrix=matrix,
            penalty=penalty + bias_precision * float(biases @ biases) / 2,
            shares=shares,
            biases=biases,
            patterns=(self._has_several_scans @ fit.patterns + 1) / (self._has_several_scans.sum() + 3),
        )

    def fit(self, class_log_likelihoods: np.ndarray, bias_precision: float, *, noisy: bool) -> NoiseFit:
        """Fit the noisy model, or the clean one.

        Args:
            class_log_likelihoods: Shape (N, C). Those of each scan, up to a constant for the scan.
            bias_precision: The precision of the biases' prior.
        """
        classes = class_log_likelihoods.shape[1]
        guesses = softmax(class_log_likelihoods, axis=1) if noisy else _normalised(self.allowed)[0]
        random_share = _INITIAL_RANDOM_SHARE if noisy else _CLEAN_RANDOM_SHARE
        initial = Parameters(
            matrix=symmetric_matrix(classes, random_share * (1 - 1 / classes)),
            penalty=0,
            shares=_shares(self.weights @ guesses),
            biases=np.zeros(classes),
            patterns=np.full(3, 1 / 3),
        )
        fit = self.expectation(class_log_likelihoods, initial)
        for _ in range(_MOST_ITERATIONS):
            previous = fit
            parameters = self._maximisation(class_log_likelihoods, previous, bias_precision, noisy)
            fit = self.expectation(class_log_likelihoods, parameters)
            if abs(fit.log_likelihood - previous.log_likelihood) < _TOLERANCE:
                break
        return fit
