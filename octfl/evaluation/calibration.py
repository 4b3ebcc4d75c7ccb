"""Calibration: whether a model is right as often as its top probability says. Its sums add up over sites."""

import numpy as np

from octfl.common.seeds import stream
from octfl.evaluation.cases import Answers
from octfl.evaluation.scores import Estimate
from octfl.evaluation.wilson import Z

CONFIDENCE_BINS = 10
_REPLICATES = 4000


def confidence_bins(answers: Answers) -> np.ndarray:
    """The tenth that each case's top probability lies in, shape (K,)."""
    edges = np.arange(1, CONFIDENCE_BINS) / CONFIDENCE_BINS
    return np.digitize(answers.probabilities.max(axis=1), edges, right=True)


def confidence_sums(answers: Answers, sparse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each bin's sum of top probabilities, (B,), and the sums of products of the patients' totals, (B + 1, B + 1).

    A patient's totals are each bin's right answers less its top probabilities, and last the number of cases.

    Args:
        sparse: Shape (B,). A case in these bins counts at the bin's middle, since the sum would give its probability.
    """
    bins = confidence_bins(answers)
    confidence = np.where(sparse[bins], (bins + 0.5) / CONFIDENCE_BINS, answers.probabilities.max(axis=1))
    distinct, patients = np.unique(answers.patients, return_inverse=True)
    totals = np.zeros((len(distinct), CONFIDENCE_BINS + 1))
    np.add.at(totals, (patients, bins), answers.correct - confidence)
    totals[:, -1] = np.bincount(patients)
    return np.bincount(bins, confidence, CONFIDENCE_BINS).astype(float), totals.T @ totals


def calibration_error(gaps: np.ndarray, products: np.ndarray, cases: int, patients: int) -> Estimate:
    """Estimate the expected calibration error, with an interval from a multiplier bootstrap by patient.

    Chance alone opens a gap in each bin, and adds it to the estimate. So the lower end takes a replicate's whole error
    off in every bin whose gap could have either sign.

    Args:
        gaps: Shape (B,). Each bin's right answers less its top probabilities.
        products: The second of the `confidence_sums`.
    """
    shares = gaps / cases
    value = float(np.abs(shares).sum())
    if patients < 2:
        return Estimate(value=value, low=None, high=None)
    gradient = np.column_stack([np.eye(CONFIDENCE_BINS), -shares])
    covariance = gradient @ products @ gradient.T / cases**2 * patients / (patients - 1)
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(variances.clip(0)) @ axes.T
    errors = stream("calibration").normal(size=(_REPLICATES, CONFIDENCE_BINS)) @ root
    signed = errors * np.sign(shares)
    has_clear_sign = np.abs(shares) > Z * errors.std(axis=0)
    overshoot = np.quantile(np.where(has_clear_sign, signed, np.abs(errors)).sum(axis=1), 0.975)
    shortfall = -np.quantile(signed.sum(axis=1), 0.025)
    return Estimate(value=value, low=max(value - overshoot, 0), high=min(value + shortfall, 1))
