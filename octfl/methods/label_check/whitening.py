"""Pooling the sites' feature spreads into one map that evens them out and damps scanner differences."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from octfl.federation.client.gate import Aggregate, Shape
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.scatter import Scatter
from octfl.training.embedding import WIDTH, Embedded

_NUISANCE_WEIGHT = 3.0
_LEAST_RIDGE = 0.25
_SCANS_PER_DIMENSION = 4


class Spread(Record):
    """How a site's features vary between scans, and between imitated scanners."""

    mean: Annotated[Aggregate, Shape(WIDTH)]
    scans: Annotated[Scatter, Shape(WIDTH)]
    nuisance: Annotated[Scatter, Shape(WIDTH)]


def spread_of(embedded: Embedded) -> Spread:
    """A shift lies between two scanners, so each is given half of its variance."""
    features, shifts = embedded.features, embedded.shifts * np.float32(0.5**0.5)
    mean = features.mean(axis=0, dtype=np.float64)
    return Spread(
        mean=Aggregate(count=len(features), values=mean),
        scans=Scatter.of(features - mean.astype(features.dtype)),
        nuisance=Scatter.of(shifts),
    )


def _ridge(values: np.ndarray, variances: np.ndarray, scans: float) -> float:
    """Large enough that several scans are left for each dimension that whitening opens up.

    With fewer, every scan ends up equally far from every other, and none can be judged by the rest.
    """
    ridge = _LEAST_RIDGE
    while (variances / (values + ridge)).sum() > scans / _SCANS_PER_DIMENSION:
        ridge *= 1.25
    return ridge


def whitening(spreads: Sequence[Spread], classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre, (D,), and the matrix, (D, D), with which x = (z − centre) @ matrix."""
    counts = np.array([spread.mean.count for spread in spreads])
    means = np.stack([spread.mean.values for spread in spreads])
    centre = counts @ means / counts.sum()
    between = ((means - centre).T * counts) @ (means - centre)
    covariance = (sum(spread.scans.matrix() for spread in spreads) + between) / counts.sum()
    nuisance = sum(s.nuisance.matrix() for s in spreads) / sum(s.nuisance.top.count for s in spreads)
    scale = np.sqrt(np.maximum(np.diag(covariance), 1e-12))
    covariance, nuisance = (matrix / np.outer(scale, scale) for matrix in (covariance, nuisance))
    values, vectors = np.linalg.eigh(covariance + _NUISANCE_WEIGHT * nuisance)
    ridge = _ridge(values, ((covariance @ vectors) * vectors).sum(axis=0), counts.sum())
    matrix = (vectors / np.sqrt(values + ridge)) @ vectors.T
    leading = np.linalg.eigvalsh(matrix @ covariance @ matrix)[1 - classes :].mean()
    return centre, matrix / scale[:, None] / np.sqrt(max(leading, 1e-12))
