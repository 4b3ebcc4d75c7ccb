"""Splitting values into a low and a high group, with two-component Gaussian mixtures."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

_STARTS = 9


def _high_rows(rows: np.ndarray, start: int) -> tuple[bool, ...] | None:
    mixture = GaussianMixture(2, random_state=start)
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            high = mixture.fit_predict(rows) == mixture.means_.sum(axis=1).argmax()
    except ValueError:
        return None
    return tuple(high) if 0 < high.sum() < len(high) else None


def split(values: np.ndarray) -> np.ndarray | None:
    """Mask, (N,), the high group of values or rows, by the commonest of nine fits. None if there is no split.

    It splits whatever differs, even where nothing is wrong.
    """
    if len(values) < 3 or not values.size or np.ptp(values, axis=0).max() < 1e-9:
        return None
    rows = values.reshape(len(values), -1).astype(np.float64)
    outcomes = Counter(filter(None, (_high_rows(rows, start) for start in range(_STARTS))))
    return np.array(outcomes.most_common(1)[0][0]) if outcomes else None


@dataclass(frozen=True)
class TwoGaussians:
    """A two-component mixture over values scaled to lie between 0 and 1. Its arrays hold the lower component first."""

    scaled: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def posteriors(self, points: np.ndarray) -> np.ndarray:
        """Each point's posterior of the two components, (N, 2)."""
        deviance = (points[:, None] - self.means) ** 2 / self.variances + np.log(self.variances)
        return softmax(np.log(self.weights) - deviance / 2, axis=1)

    def low(self, points: np.ndarray | None = None) -> np.ndarray:
        """The lower component's posterior, by default of the fitted values. It never rises with the value."""
        return self.posteriors(np.clip(self.scaled if points is None else points, *self.means))[:, 0]


def fit_two_gaussians(values: np.ndarray) -> TwoGaussians | None:
    """Fit a mixture without randomness, from a split at the mean. None if the values do not fall into two groups."""
    if len(values) < 2 or not np.isfinite(values).all() or np.ptp(values) < 1e-6:
        return None
    x = (values.astype(np.float64) - values.min()) / np.ptp(values)
    shares = np.stack([x <= x.mean(), x > x.mean()], axis=1).astype(np.float64)
    for _ in range(30):
        sizes = shares.sum(axis=0) + 1e-12
        means = x @ shares / sizes
        variances = (shares * (x[:, None] - means) ** 2).sum(axis=0) / sizes + 5e-4
        order = np.argsort(means)
        fitted = TwoGaussians(x, sizes[order] / len(x), means[order], variances[order])
        shares = fitted.posteriors(x)
    return fitted if 0 < (fitted.low() > 0.5).sum() < len(x) else None
