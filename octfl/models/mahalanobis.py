"""FedGRC's head: the nearest class mean under one pooled covariance, over the last three stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve

ClassMeans = Mapping[int, tuple[float, np.ndarray]]
"""One site's number of scans and mean features, for each class that it reports."""

_IMPOSSIBLE_LOGIT = -1e9


@dataclass(frozen=True)
class ClassGaussians:
    """One Gaussian per class, with a common covariance, as all sites share them.

    Attributes:
        scales: Shape (D,). Each feature is divided by its stage's root mean square length.
        means: Shape (C, D). In scaled units, like `covariance`, (D, D), which includes the ridge.
        known: Shape (C,). The classes that some site reported.
    """

    scales: np.ndarray
    means: np.ndarray
    covariance: np.ndarray
    known: np.ndarray

    def head(self, own: ClassMeans | None = None, halfway: float = 1) -> dict[str, np.ndarray]:
        """The head's tensors. With a site's `own` means, each shared one moves n / (n + halfway) of the way there."""
        means = self.means.copy()
        for c, (count, mean) in (own or {}).items():
            means[c] += count / (count + halfway) * (mean / self.scales - means[c])
        weights = solve(self.covariance, means.T, assume_a="pos").T * self.known[:, None]
        offsets = np.where(self.known, -0.5 * (means * weights).sum(axis=1), _IMPOSSIBLE_LOGIT)
        return {"discriminants": (weights / self.scales).astype(np.float32), "offsets": offsets.astype(np.float32)}


def pool(sites: Sequence[ClassMeans], scatter: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The counts, (C,), means, (C, D), and within-class covariance of all sites' scans together.

    `scatter` is the sum of each site's scatter about its own class means.
    """
    labels = np.array([c for site in sites for c in site])
    counts = np.array([count for site in sites for count, _ in site.values()])
    site_means = np.array([mean for site in sites for _, mean in site.values()])
    weights = (labels == np.arange(classes)[:, None]) * counts
    totals = weights.sum(axis=1)
    means = weights @ site_means / np.maximum(totals, 1)[:, None]
    between = site_means - means[labels]
    return totals, means, (scatter + (between.T * counts) @ between) / totals.sum()


def stage_scales(counts: np.ndarray, means: np.ndarray, covariance: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """The scale of each feature, (D,): the root mean square length of its stage's vector."""
    energies = np.diag(covariance) + counts @ means**2 / counts.sum()
    lengths = np.sqrt(np.add.reduceat(energies, np.cumsum([0, *widths[:-1]])))
    return np.repeat(np.maximum(lengths, 1e-6), widths)


def class_gaussians(
    counts: np.ndarray, means: np.ndarray, covariance: np.ndarray, scales: np.ndarray, ridge: float
) -> ClassGaussians:
    """Build the Gaussians: scale the pooled statistics, and add `ridge` times the mean variance."""
    scaled = covariance / np.outer(scales, scales)
    floor = max(ridge * np.trace(scaled) / len(scaled), 1e-8)
    return ClassGaussians(scales, means / scales, scaled + floor * np.eye(len(scaled)), counts > 0)
