"""A site's mixture model on the unit sphere, and how typical each scan's cluster is of its label."""

import numpy as np
from scipy.special import softmax
from sklearn.cluster import kmeans_plusplus

from octfl.federation.protocol.records import Record
from octfl.methods.common.mixtures import fit_two_gaussians
from octfl.methods.common.vectors import blend, one_hot, unit

_INITIAL_BACKGROUND = 0.05
_KMEANS_ITERATIONS = 10
_TEMPERATURE = 2
_CLUSTER_PSEUDO_COUNT = 5  # shared among the clusters
_PSEUDO_COUNT = 0.5  # for the background, and for each cell of the template


class Mixture(Record):
    """A mixture of G von Mises-Fisher clusters and a uniform background.

    Attributes:
        means: Shape (G, D). Of unit length.
        concentrations: Shape (G,).
        weights: Shape (G,). They sum to 1 without the background's.
        background: The background's weight.
    """

    means: np.ndarray
    concentrations: np.ndarray
    weights: np.ndarray
    background: float

    def responsibilities(self, embeddings: np.ndarray, reliability: np.ndarray) -> np.ndarray:
        """Each scan's tempered posterior of each component, (N, 1 + G), with the background first."""
        similarities = embeddings @ self.means.T
        cluster_logits = reliability[:, None] * self.concentrations * similarities + np.log(self.weights)
        background_logits = np.full(len(embeddings), np.log(self.background))
        return softmax(np.column_stack([background_logits, cluster_logits]) / _TEMPERATURE, axis=1)

    def towards(self, other: "Mixture", share: float) -> "Mixture":
        """Interpolate `share` of the way to another mixture."""
        return Mixture(
            means=unit(blend(self.means, other.means, share)),
            concentrations=blend(self.concentrations, other.concentrations, share),
            weights=blend(self.weights, other.weights, share),
            background=np.clip(self.background + share * (other.background - self.background), 0.001, 0.2),
        )


def concentration(resultant_length: np.ndarray, dimensions: int) -> np.ndarray:
    """Estimate a von Mises-Fisher concentration from the length of the mean of unit vectors."""
    length = np.clip(resultant_length, 1e-6, 1 - 1e-6)
    return length * (dimensions - length**2) / (1 - length**2)


def view_agreement(first: np.ndarray, second: np.ndarray, usable: np.ndarray | slice = slice(None)) -> np.ndarray:
    """The concentration of each scan's two unit embeddings, (N,), relative to the median of the `usable` scans."""
    concentrations = concentration(np.linalg.norm(first + second, axis=1) / 2, first.shape[1])
    return np.clip(concentrations / (np.median(concentrations[usable]) + 1e-8), 0.2, 2)


def fit_mixture(embeddings: np.ndarray, responsibilities: np.ndarray) -> Mixture:
    """The M-step: the mixture that these responsibilities, (N, 1 + G), imply."""
    sums = responsibilities[:, 1:].T @ embeddings
    sizes = responsibilities[:, 1:].sum(axis=0)
    resultant_lengths = np.linalg.norm(sums, axis=1) / (sizes + 1e-8)
    return Mixture(
        means=unit(sums),
        concentrations=concentration(resultant_lengths, embeddings.shape[1]).clip(0.5, 100),
        weights=(sizes + _CLUSTER_PSEUDO_COUNT / len(sizes)) / (sizes.sum() + _CLUSTER_PSEUDO_COUNT),
        background=(responsibilities[:, 0].sum() + _PSEUDO_COUNT) / (len(embeddings) + _PSEUDO_COUNT),
    )


def initial_mixture(embeddings: np.ndarray, clusters: int, seed: int) -> Mixture:
    """Initialise a mixture by spherical k-means."""
    centres, _ = kmeans_plusplus(embeddings, clusters, random_state=seed)
    for _ in range(_KMEANS_ITERATIONS):
        members = one_hot((embeddings @ centres.T).argmax(axis=1), clusters)
        has_members = members.sum(axis=0) > 0
        centres = np.where(has_members[:, None], unit(members.T @ embeddings), centres)
    mixture = fit_mixture(embeddings, np.column_stack([np.zeros(len(embeddings)), members]))
    return mixture.model_copy(update={"means": centres, "background": _INITIAL_BACKGROUND})


def _cluster_counts(memberships: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return _PSEUDO_COUNT + one_hot(labels, classes).T @ memberships


def class_template(memberships: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Each class's distribution over the clusters, (C, G), from the scans' soft `memberships`, (N, G)."""
    counts = _cluster_counts(memberships, labels, classes)
    return counts / counts.sum(axis=1, keepdims=True)


def template_match(memberships: np.ndarray, labels: np.ndarray, template: np.ndarray) -> np.ndarray:
    """The published score, (N,): how likely each scan's cluster is for its label."""
    return (template[labels] * memberships).sum(axis=1)


def label_support(memberships: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Our score, (N,): how common each scan's label is in its cluster, relative to the commonest label there.

    At a site with one main class every label spreads over the clusters alike, so the published score tells nothing.
    """
    counts = _cluster_counts(memberships, labels, classes)
    shares = memberships @ (counts / counts.sum(axis=0)).T
    return shares[np.arange(len(labels)), labels] / np.maximum(shares.max(axis=1), 1e-300)


def typical_probability(matches: np.ndarray, is_judged: np.ndarray) -> np.ndarray | None:
    """Each scan's probability, (N,), of being in the high-match group: 1 if not judged. None without two groups."""
    mixture = fit_two_gaussians(1 - matches[is_judged])
    if mixture is None:
        return None
    probabilities = np.ones(len(matches))
    probabilities[is_judged] = mixture.low_posterior()
    return probabilities
