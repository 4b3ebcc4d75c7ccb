"""Splitting values into a low and a high group, with two-component Gaussian mixtures."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

_RANDOM_STARTS = 9
_EM_ITERATIONS = 30
_ADDED_VARIANCE = 5e-4


def _fit_high_group(rows: np.ndarray, seed: int) -> tuple[bool, ...] | None:
    mixture = GaussianMixture(2, random_state=seed)
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            components = mixture.fit_predict(rows)
    except ValueError:
        return None
    is_high = components == mixture.means_.sum(axis=1).argmax()
    return tuple(is_high) if 0 < is_high.sum() < len(is_high) else None


def high_group(values: np.ndarray) -> np.ndarray | None:
    """Find the values in a mixture's higher component, by the most common outcome of nine random starts.

    Any values that differ are split, whether or not they really form two groups.

    Args:
        values: Shape (N,) or (N, D).

    Returns:
        A mask of shape (N,), or None if the values are too few or all equal.
    """
    if len(values) < 3 or not values.size or np.ptp(values, axis=0).max() < 1e-9:
        return None
    rows = values.reshape(len(values), -1).astype(np.float64)
    fits = [_fit_high_group(rows, seed) for seed in range(_RANDOM_STARTS)]
    votes = Counter(fit for fit in fits if fit is not None)
    if not votes:
        return None
    winner, _ = votes.most_common(1)[0]
    return np.array(winner)


@dataclass(frozen=True)
class TwoGaussians:
    """A two-component Gaussian mixture over one-dimensional values.

    Attributes:
        scaled: Shape (N,). The fitted values, min-max scaled to [0, 1].
        weights, means, variances: Shape (2,), with the lower component first.
    """

    scaled: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def posteriors(self, points: np.ndarray) -> np.ndarray:
        """Each point's posterior probability of the two components, (N, 2)."""
        deviance = (points[:, None] - self.means) ** 2 / self.variances + np.log(self.variances)
        return softmax(np.log(self.weights) - deviance / 2, axis=1)

    def low_posterior(self, points: np.ndarray | None = None) -> np.ndarray:
        """The lower component's posterior for `points`, by default the fitted values.

        Points are clipped to lie between the two means, so that the wider component cannot claim both tails.
        """
        points = self.scaled if points is None else points
        return self.posteriors(np.clip(points, *self.means))[:, 0]


def fit_two_gaussians(values: np.ndarray) -> TwoGaussians | None:
    """Fit a mixture by EM, deterministically, from a split at the mean. None if the values form no two groups."""
    if len(values) < 2 or not np.isfinite(values).all() or np.ptp(values) < 1e-6:
        return None
    scaled = (values.astype(np.float64) - values.min()) / np.ptp(values)
    responsibilities = np.stack([scaled <= scaled.mean(), scaled > scaled.mean()], axis=1).astype(np.float64)
    for _ in range(_EM_ITERATIONS):
        sizes = responsibilities.sum(axis=0) + 1e-12
        means = scaled @ responsibilities / sizes
        variances = (responsibilities * (scaled[:, None] - means) ** 2).sum(axis=0) / sizes + _ADDED_VARIANCE
        order = np.argsort(means)
        mixture = TwoGaussians(scaled, sizes[order] / len(scaled), means[order], variances[order])
        responsibilities = mixture.posteriors(scaled)
    low_count = (mixture.low_posterior() > 0.5).sum()
    return mixture if 0 < low_count < len(scaled) else None
