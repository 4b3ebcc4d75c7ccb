"""The two accounts of one site's labels: that they are right, or that a confusion table made them.

N scans, C classes. `scores`, (N, C), say how much each scan looks like each class.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import softmax

SHARPNESS = (2.0, 3.0, 5.0, 8.0)
SLIP = 0.01
"""The share of labels that even the clean account lets be wrong."""
_EM_STEPS = 25
_UNKNOWN = -1e4


def class_scores(
    x: np.ndarray, groups: np.ndarray, own: np.ndarray, sums: np.ndarray, masses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Score each scan against class means that leave out its own patient.

    Args:
        x: Shape (N, D). Whitened features.
        groups: Shape (N,). Patient numbers from 0.
        own: Shape (N, C). The weight with which each scan went into each class's sum.
        sums: Shape (C, D). Weighted sums of x over all sites.
        masses: Shape (C,). Their total weights.

    Returns:
        The scores x·μ − ‖μ‖²/2, and whether any other patient stands for the class, both (N, C).
    """
    scores, known = np.empty(own.shape), np.empty(own.shape, dtype=bool)
    for c in range(own.shape[1]):
        share = csr_matrix((own[:, c].astype(x.dtype), (groups, np.arange(len(x)))))
        mass = masses[c] - np.bincount(groups, own[:, c])
        means = (sums[c].astype(x.dtype) - share @ x) / (mass + 1)[:, None].astype(x.dtype)
        scores[:, c] = np.einsum("nd,nd->n", x, means[groups]) - 0.5 * np.einsum("gd,gd->g", means, means)[groups]
        known[:, c] = (mass > 1e-3)[groups]
    return np.where(known, scores, _UNKNOWN), known


def _likelihoods(scores: np.ndarray) -> np.ndarray:
    """Shape (sharpnesses, N, C)."""
    return softmax(np.multiply.outer(SHARPNESS, scores), axis=2) + 1e-300


def clean_fits(scores: np.ndarray, labels: np.ndarray, renamings: np.ndarray) -> np.ndarray:
    """Shape (R,). The log-likelihood of the labels if they are right, and name c means column `renaming[c]`."""
    classes = scores.shape[1]
    shares = np.bincount(labels, minlength=classes) + 0.5
    best = np.full(len(renamings), -np.inf)
    for likelihood in _likelihoods(scores):
        for k, renaming in enumerate(renamings):
            total = likelihood @ shares[np.argsort(renaming)]
            right = likelihood[np.arange(len(labels)), renaming[labels]] * shares[labels]
            best[k] = max(best[k], np.log((1 - SLIP) * right / total + SLIP / classes).sum())
    return best


@dataclass(frozen=True)
class NoisyFit:
    """The best confusion table for a site's labels.

    Attributes:
        log_likelihood: Of the labels under it.
        counts: Shape (C, C). Expected numbers of scans by recorded label (rows) and true class (columns).
        posterior: Shape (N, C). Each scan's true class, given its looks and its label.
    """

    log_likelihood: float
    counts: np.ndarray
    posterior: np.ndarray


def noisy_fit(scores: np.ndarray, labels: np.ndarray) -> NoisyFit:
    """Fit the joint table of recorded and true classes by expectation-maximisation, at each sharpness."""
    classes = scores.shape[1]
    likelihoods, one_hot = _likelihoods(scores), np.eye(classes)[labels].T
    joints = np.ones((len(SHARPNESS), classes, classes))
    for _ in range(_EM_STEPS):
        posteriors = likelihoods * joints[:, labels]
        posteriors /= (posteriors @ np.ones(classes))[..., None]
        joints = one_hot @ posteriors + 0.1 + 0.5 * np.eye(classes)
    weighted = likelihoods * joints[:, labels]
    fits = np.log(weighted.sum(axis=2) / np.einsum("bnc,bc->bn", likelihoods, joints.sum(axis=1))).sum(axis=1)
    best = weighted[fits.argmax()]
    posterior = best / best.sum(axis=1, keepdims=True)
    return NoisyFit(float(fits.max()), one_hot @ posterior, posterior)


def noise_rates(counts: np.ndarray, renamings: np.ndarray) -> np.ndarray:
    """Shape (R,). The share of labels that are wrong under each renaming."""
    return 1 - counts[np.arange(len(counts)), renamings].sum(axis=1) / max(counts.sum(), 1e-12)
