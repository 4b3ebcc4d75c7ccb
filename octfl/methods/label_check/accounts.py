"""The two accounts of one site's labels: that they are right, or that a confusion table made them.

N scans, C classes. `scores`, (N, C), say how much each scan looks like each class.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

SHARPNESS = (2.0, 3.0, 5.0, 8.0)
SLIP = 0.01
"""The share of labels that even the clean account lets be wrong."""
_EM_STEPS = 25
_UNKNOWN = -1e4


def _patient_sums(x: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's weighted sum of x, (G, D), and sum of weights, (G,). `groups` must be sorted."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
    share = csr_array((weights.astype(x.dtype), np.arange(len(x)), starts))
    return share @ x, np.bincount(groups, weights)


def class_sums(x: np.ndarray, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shape (C, D + 3). Per class: Σ w·x and Σ w, then the squares of both, summed patient by patient.

    Args:
        x: Shape (N, D). Whitened features.
        groups: Shape (N,). Patient numbers from 0, in rising order.
        weights: Shape (N, C). How much each scan counts for each class.
    """
    rows = []
    for column in weights.T:
        sums, masses = _patient_sums(x, groups, column)
        rows.append([*sums.sum(axis=0, dtype=float), masses.sum(), np.einsum("gd,gd->", sums, sums), masses @ masses])
    return np.array(rows)


def scaled(sums: np.ndarray, factor: float) -> np.ndarray:
    """What `class_sums` would give if every weight were multiplied by `factor`."""
    return sums * np.repeat([factor, factor**2], [sums.shape[-1] - 2, 2])


def class_scores(x: np.ndarray, groups: np.ndarray, own: np.ndarray, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score each scan as x·μ − ‖μ‖²/2, against class means μ that leave out its own patient.

    A mean of few scans is too long by its noise, which would count against rare classes. So ‖μ‖² is taken from
    the products of different patients alone.

    Args:
        own: Shape (N, C). The weights with which these scans went into `pool`.
        pool: The `class_sums` of all sites.

    Returns:
        The scores, and whether two other patients stand for the class, both (N, C).
    """
    scores, known = np.empty(own.shape), np.empty(own.shape, dtype=bool)
    for c, row in enumerate(pool):
        sums, masses = _patient_sums(x, groups, own[:, c])
        others, mass = row[:-3].astype(x.dtype) - sums, row[-3] - masses
        products = np.einsum("gd,gd->g", others, others) - (row[-2] - np.einsum("gd,gd->g", sums, sums))
        pairs = mass**2 - (row[-1] - masses**2)
        known[:, c] = (pairs > 1e-3)[groups]
        along = np.einsum("nd,nd->n", x, others[groups]) / np.maximum(mass, 1e-6)[groups]
        scores[:, c] = along - 0.5 * np.maximum(products / np.maximum(pairs, 1e-6), 0)[groups]
    return np.where(known, scores, _UNKNOWN), known


def _likelihoods(scores: np.ndarray) -> np.ndarray:
    """Shape (sharpnesses, N, C)."""
    return np.exp(np.multiply.outer(SHARPNESS, scores - scores.max(axis=1, keepdims=True)).clip(min=-200))


def clean_fits(scores: np.ndarray, labels: np.ndarray, renamings: np.ndarray) -> np.ndarray:
    """Shape (R,). The log-likelihood of the labels if they are right, and name c means column `renaming[c]`."""
    classes = scores.shape[1]
    shares = np.bincount(labels, minlength=classes) + 0.5
    fits = []
    for likelihood in _likelihoods(scores):
        right = np.take_along_axis(likelihood, renamings.T[labels], axis=1) * shares[labels, None]
        total = likelihood @ shares[np.argsort(renamings)].T
        fits.append(np.log((1 - SLIP) * right / total + SLIP / classes).sum(axis=0))
    return np.max(fits, axis=0)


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
        posteriors = likelihoods * joints.take(labels, axis=1)
        posteriors /= (posteriors @ np.ones(classes))[..., None]
        joints = one_hot @ posteriors + 0.1 + 0.5 * np.eye(classes)
    weighted = likelihoods * joints.take(labels, axis=1)
    fits = np.log(weighted.sum(axis=2) / np.einsum("bnc,bc->bn", likelihoods, joints.sum(axis=1))).sum(axis=1)
    best = weighted[fits.argmax()]
    posterior = best / best.sum(axis=1, keepdims=True)
    return NoisyFit(float(fits.max()), one_hot @ posterior, posterior)


def noise_rates(counts: np.ndarray, renamings: np.ndarray) -> np.ndarray:
    """Shape (R,). The share of labels that are wrong under each renaming."""
    return 1 - counts[np.arange(len(counts)), renamings].sum(axis=1) / max(counts.sum(), 1e-12)
