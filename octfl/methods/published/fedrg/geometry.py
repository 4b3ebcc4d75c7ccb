"""A site's mixture on the sphere, and how typical each scan's place in it is of its label."""

import numpy as np
from scipy.special import softmax
from sklearn.cluster import kmeans_plusplus

from octfl.federation.protocol.records import Record
from octfl.methods.common.mixtures import fit_two_gaussians
from octfl.methods.common.vectors import blend, one_hot, unit

_FIRST_BACKGROUND = 0.05


class Mixture(Record):
    """A mixture of G von Mises-Fisher clusters and a uniform background.

    Attributes:
        means: Shape (G, D). Of unit length.
        concentrations: Shape (G,).
        weights: Shape (G,). They sum to 1 without the background's.
    """

    means: np.ndarray
    concentrations: np.ndarray
    weights: np.ndarray
    background: float

    def responsibilities(self, z: np.ndarray, reliability: np.ndarray) -> np.ndarray:
        """Each scan's posterior of each component, (N, 1 + G), with the background first."""
        clusters = reliability[:, None] * self.concentrations * (z @ self.means.T) + np.log(self.weights)
        return softmax(np.column_stack([np.full(len(z), np.log(self.background)), clusters]) / 2, axis=1)

    def towards(self, fitted: "Mixture", share: float) -> "Mixture":
        """Interpolate `share` of the way to another mixture."""
        return Mixture(
            means=unit(blend(self.means, fitted.means, share)),
            concentrations=blend(self.concentrations, fitted.concentrations, share),
            weights=blend(self.weights, fitted.weights, share),
            background=np.clip(self.background + share * (fitted.background - self.background), 0.001, 0.2),
        )


def concentration(resultant: np.ndarray, dimensions: int) -> np.ndarray:
    """Estimate a von Mises-Fisher concentration from the length of the mean of unit vectors."""
    length = np.clip(resultant, 1e-6, 1 - 1e-6)
    return length * (dimensions - length**2) / (1 - length**2)


def view_agreement(z: np.ndarray, other: np.ndarray, usable: np.ndarray | slice = slice(None)) -> np.ndarray:
    """The agreement of each scan's two views, (N,), relative to the median of the `usable` scans."""
    found = concentration(np.linalg.norm(z + other, axis=1) / 2, z.shape[1])
    return np.clip(found / (np.median(found[usable]) + 1e-8), 0.2, 2)


def fitted_mixture(z: np.ndarray, responsibilities: np.ndarray) -> Mixture:
    """The mixture that these responsibilities imply."""
    sums, sizes = responsibilities[:, 1:].T @ z, responsibilities[:, 1:].sum(axis=0)
    return Mixture(
        means=unit(sums),
        concentrations=concentration(np.linalg.norm(sums, axis=1) / (sizes + 1e-8), z.shape[1]).clip(0.5, 100),
        weights=(sizes + 5 / len(sizes)) / (sizes.sum() + 5),
        background=(responsibilities[:, 0].sum() + 0.5) / (len(z) + 0.5),
    )


def first_mixture(z: np.ndarray, clusters: int, seed: int) -> Mixture:
    """Initialise a mixture by spherical k-means."""
    centres = kmeans_plusplus(z, clusters, random_state=seed)[0]
    for _ in range(10):
        members = one_hot((z @ centres.T).argmax(axis=1), clusters)
        centres = np.where(members.sum(axis=0)[:, None] > 0, unit(members.T @ z), centres)
    fitted = fitted_mixture(z, np.column_stack([np.zeros(len(z)), members]))
    return fitted.model_copy(update={"means": centres, "background": _FIRST_BACKGROUND})


def template(shares: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Each class's distribution over the clusters, (C, G), from the scans' `shares` in them, (N, G)."""
    counts = 0.5 + one_hot(labels, classes).T @ shares
    return counts / counts.sum(axis=1, keepdims=True)


def typicality(shares: np.ndarray, labels: np.ndarray, template: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each scan's match with its label's row of the template, and that match relative to the best possible."""
    match = (template[labels] * shares).sum(axis=1)
    return match, match / template.max(axis=1)[labels]


def fitting(scores: np.ndarray, judged: np.ndarray) -> np.ndarray | None:
    """The chance, (N,), that each scan is a typical one: 1 if it is not `judged`. None without two groups."""
    groups = fit_two_gaussians(1 - scores[judged])
    if groups is None:
        return None
    chances = np.ones(len(scores))
    chances[judged] = groups.low()
    return chances
