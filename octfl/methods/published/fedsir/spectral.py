"""The spectral maths, in float64. Features are (N, D) and never centred; no result depends on a vector's sign."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Directions, Shape

RESIDUAL_RANK = 12
_MIN_RELIABLE_SCANS = 100
_MIN_EIGENGAP = 0.03


class ClassSpectrum(Record):
    """The singular value decomposition of one class's features at one site.

    Attributes:
        directions: The first right singular vector, then the principal or the residual ones.
        gap: The relative gap between the first two singular values.
        share: The first singular value's share of their sum.
    """

    count: int
    directions: Annotated[Directions | None, Shape("features")]
    gap: float
    share: float


class Subspace(Record):
    """One class's subspace over all clean sites: its direction, (D,), and its residual basis, (rank, D)."""

    direction: np.ndarray
    residual: np.ndarray


def _svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The singular values and right singular vectors. Going through QR avoids forming the N left ones."""
    triangle = np.linalg.qr(matrix.astype(np.float64), mode="r")
    _, values, vectors = np.linalg.svd(triangle, full_matrices=False)
    return values, vectors


def first_direction(features: np.ndarray) -> np.ndarray:
    """The first right singular vector."""
    _, vectors = _svd(features)
    return vectors[0]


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
    noisy_component = mixture.means_[:, 0].argmax()
    return mixture.predict_proba(scaled)[:, noisy_component]


def class_spectrum(features: np.ndarray, rank: int | None = None, *, principal: bool = False) -> ClassSpectrum:
    """Decompose a class's features.

    Args:
        rank: The number of principal directions. Unset: the fewest that hold 10/11 of the singular values' sum.
        principal: After the first direction, return the other principal ones in place of the residual ones.
    """
    values, vectors = _svd(features)
    total = max(values.sum(), 1e-300)
    if rank is None:
        holds_enough = 11 * np.cumsum(values) >= 10 * total * (1 - 1e-9)
        rank = int(np.argmax(holds_enough)) + 1
    later = range(1, min(rank, len(values))) if principal else range(rank, len(values))
    chosen = [0, *later[:RESIDUAL_RANK]]
    return ClassSpectrum(
        count=len(features),
        directions=Directions(count=len(features), vectors=vectors[chosen], weights=values[chosen] / total),
        gap=float(1 - values[1] / values[0]) if len(values) > 1 and values[0] else 1.0,
        share=float(values[0] / total),
    )


def _mean_projector_eigenpairs(bases: Sequence[np.ndarray], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors (as rows) of Σ w·VᵀV / Σ w, largest first."""
    scaled = [np.sqrt(weight / weights.sum()) * basis for basis, weight in zip(bases, weights, strict=True)]
    values, vectors = _svd(np.concatenate(scaled))
    return values**2, vectors


def consensus_subspace(spectra: Sequence[ClassSpectrum]) -> Subspace | None:
    """Merge the clean sites' spectra of a class. Where they are too few or disagree, take the largest site's."""
    usable = []
    reliable_bases = []
    weights = []
    for spectrum in spectra:
        if spectrum.directions is None or len(spectrum.directions.vectors) < 2:
            continue
        usable.append((spectrum.count, spectrum.directions.vectors))
        if spectrum.count >= _MIN_RELIABLE_SCANS and spectrum.gap * spectrum.share > 0:
            reliable_bases.append(spectrum.directions.vectors)
            weights.append(spectrum.count * spectrum.gap * spectrum.share)
    if not usable:
        return None
    if len(reliable_bases) >= 2:
        values, firsts = _mean_projector_eigenpairs([basis[:1] for basis in reliable_bases], np.array(weights))
        if values[0] - values[1] >= _MIN_EIGENGAP:
            values, residual = _mean_projector_eigenpairs([basis[1:] for basis in reliable_bases], np.array(weights))
            return Subspace(direction=firsts[0], residual=residual[values > 1e-12][:RESIDUAL_RANK])
    _, basis = max(usable, key=itemgetter(0))
    return Subspace(direction=basis[0], residual=basis[1:])


def pooled_subspace(spectra: Sequence[ClassSpectrum]) -> Subspace | None:
    """Pool every clean site's principal directions of a class. The residual basis is their orthogonal complement."""
    scaled_bases = []
    for spectrum in spectra:
        directions = spectrum.directions
        if directions and directions.weights.any():
            # Singular values arrive as shares. The first grows as the root of the count, which restores their scale.
            singular_values = np.sqrt(directions.count) * (directions.weights / directions.weights[0])
            scaled_bases.append(singular_values[:, None] * directions.vectors)
    if not scaled_bases:
        return None
    rank = max(len(basis) for basis in scaled_bases)
    _, _, vectors = np.linalg.svd(np.concatenate(scaled_bases))
    return Subspace(direction=vectors[0], residual=vectors[rank:])
