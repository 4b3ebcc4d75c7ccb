"""The spectral maths, in float64. Features are (N, D) and never centred; no result depends on a vector's sign."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np

from octfl.federation.privacy.gate import Directions, Shape
from octfl.federation.protocol.records import Record

RESIDUAL_RANK = 12
_RELIABLE_SCANS = 100
_LEAST_EIGENGAP = 0.03


class ClassSpectrum(Record):
    """One site's spectrum of one class: its first direction, then some later ones, and how far the first leads."""

    count: int
    directions: Annotated[Directions | None, Shape("features")]
    gap: float
    share: float


class Subspace(Record):
    """One class's subspace over all clean sites: its direction, (D,), and its residual basis, (rank, D)."""

    direction: np.ndarray
    residual: np.ndarray


def _svd(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, values, vectors = np.linalg.svd(np.linalg.qr(features.astype(np.float64), mode="r"), full_matrices=False)
    return values, vectors


def first_direction(features: np.ndarray) -> np.ndarray:
    """The first right singular vector."""
    return _svd(features)[1][0]


def descriptors(directions: np.ndarray) -> np.ndarray:
    """The mean, mean square and maximum of |v_c · v_d| over the pairs of different classes."""
    similarity = np.abs(directions @ directions.T)[np.triu_indices(len(directions), 1)]
    return np.array([similarity.mean(), (similarity**2).mean(), similarity.max()])


def noisy_posteriors(by_site: np.ndarray, seed: int) -> np.ndarray:
    """Each site's posterior, (sites,), of the mixture component whose classes look more alike."""
    from sklearn.mixture import GaussianMixture  # slow to import

    spread = by_site.std(axis=0)
    if (spread < 1e-12).all():
        return np.zeros(len(by_site))
    scaled = (by_site - by_site.mean(axis=0)) / np.where(spread < 1e-12, 1, spread)
    mixture = GaussianMixture(2, covariance_type="full", n_init=30, reg_covar=1e-6, random_state=seed).fit(scaled)
    return mixture.predict_proba(scaled)[:, mixture.means_[:, 0].argmax()]


def class_spectrum(features: np.ndarray, rank: int | None = None, *, principal: bool = False) -> ClassSpectrum:
    """Decompose a class's features.

    The residual directions follow the first `rank`; unset, the fewest that hold 10/11 of the singular values.
    With `principal`, those first directions are returned in place of the residual ones.
    """
    values, vectors = _svd(features)
    total = max(values.sum(), 1e-300)
    rank = rank or int(np.argmax(11 * np.cumsum(values) >= 10 * total * (1 - 1e-9))) + 1
    later = range(1, rank) if principal else range(rank, len(values))
    chosen = [0, *(i for i in later[:RESIDUAL_RANK] if i < len(values))]
    return ClassSpectrum(
        count=len(features),
        directions=Directions(count=len(features), vectors=vectors[chosen], weights=values[chosen] / total),
        gap=float(1 - values[1] / values[0]) if len(values) > 1 and values[0] else 1.0,
        share=float(values[0] / total),
    )


def _principal(bases: Sequence[np.ndarray], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors (as rows) of Σ w·VᵀV / Σ w, largest first."""
    values, vectors = _svd(
        np.concatenate([np.sqrt(w / weights.sum()) * b for b, w in zip(bases, weights, strict=True)])
    )
    return values**2, vectors


def consensus(spectra: Sequence[ClassSpectrum]) -> Subspace | None:
    """Merge the clean sites' spectra of a class, or take the largest holder's where they are few or disagree."""
    views = [(s, s.directions.vectors) for s in spectra if s.directions and len(s.directions.vectors) > 1]
    if not views:
        return None
    reliable = [(s, vectors) for s, vectors in views if s.count >= _RELIABLE_SCANS and s.gap * s.share > 0]
    if len(reliable) > 1:
        weights = np.array([s.count * s.gap * s.share for s, _ in reliable])
        values, firsts = _principal([vectors[:1] for _, vectors in reliable], weights)
        if values[0] - values[1] >= _LEAST_EIGENGAP:
            values, residual = _principal([vectors[1:] for _, vectors in reliable], weights)
            return Subspace(direction=firsts[0], residual=residual[values > 1e-12][:RESIDUAL_RANK])
    _, vectors = max(views, key=lambda view: view[0].count)
    return Subspace(direction=vectors[0], residual=vectors[1:])


def pooled_subspace(spectra: Sequence[ClassSpectrum]) -> Subspace | None:
    """Pool every clean site's principal directions of a class. The residual basis is their orthogonal complement."""
    views = [s.directions for s in spectra if s.directions and s.directions.weights.any()]
    if not views:
        return None
    # Singular values arrive as shares. The first grows as the root of the count, which restores their scale.
    scaled = [np.sqrt(view.count) * (view.weights / view.weights[0])[:, None] * view.vectors for view in views]
    vectors = np.linalg.svd(np.concatenate(scaled))[2]
    return Subspace(direction=vectors[0], residual=vectors[max(map(len, scaled)) :])


def relabel(
    features: np.ndarray, observed: np.ndarray, subspaces: Mapping[int, Subspace], margin: float = 0
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Give a scan the class that it both aligns with best and leaves the least residual in.

    Returns:
        The labels, whether each is settled, and the scores behind them, all of shape (N,). A scan keeps its
        label, unsettled, where the two tests disagree, where its least residual is not below the next by the
        share `margin`, or where its observed class has no subspace.
    """
    z, classes = features.astype(np.float64), np.array(sorted(subspaces))
    lengths = np.maximum(np.linalg.norm(z, axis=1), 1e-300)
    alignment = np.column_stack([np.abs(z @ subspaces[c].direction) / lengths for c in classes])
    residual = np.column_stack([np.sqrt(((z @ subspaces[c].residual.T) ** 2).mean(axis=1)) for c in classes])
    best = alignment.argmax(axis=1)
    least, second = np.sort(residual, axis=1).T[:2]
    settled = (best == residual.argmin(axis=1)) & (least <= (1 - margin) * second) & np.isin(observed, classes)
    rows, own = np.arange(len(z)), np.searchsorted(classes, observed).clip(max=len(classes) - 1)
    scores = {
        "alignment": alignment[rows, best],
        "residual": residual[rows, best],
        "alignment_recorded": alignment[rows, own],
        "residual_recorded": residual[rows, own],
    }
    return np.where(settled, classes[best], observed), settled, scores
