"""TABASCO's sample selection: two scores for each scan, and the choice between them for each class."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from octfl.methods.common.mixtures import TwoGaussians, fit_two_gaussians
from octfl.methods.common.vectors import unit
from octfl.training.losses import jensen_shannon

Rule = Literal["wjsd", "acd_near", "acd_far", "kept"]
FEWEST_IN_CLASS, _FEWEST_KEPT = 10, 2


def weighted_divergence(predicted: np.ndarray, c: int) -> np.ndarray:
    """WJSD: each prediction's divergence from the label `c`, magnified where the whole class is mistaken."""
    label, mean = np.broadcast_to(np.eye(predicted.shape[1])[c], predicted.shape), predicted.mean(axis=0)
    weights = np.minimum(predicted.max(axis=1) / np.maximum(predicted[:, c], 1e-12), mean.max() / max(mean[c], 1e-12))
    return weights * jensen_shannon(torch.tensor(predicted), torch.tensor(label)).numpy()


def confident(predicted: np.ndarray) -> tuple[int, np.ndarray]:
    """The class that the model takes these scans for on average, and a mask of those that it is surest of."""
    mean = predicted.mean(axis=0)
    top = int(mean.argmax())
    threshold = (np.maximum(1, predicted[:, top] / mean[top]) * predicted[:, top]).mean()
    sure = (predicted.argmax(axis=1) == top) & (predicted[:, top] > threshold)
    return top, sure if sure.any() else ~sure


def prefers_divergence(divergence: TwoGaussians, closeness: TwoGaussians) -> bool:
    """Whether WJSD separates the class better than the distance to its centroid does."""
    far = closeness.low() > 0.5
    groups = [divergence.scaled[far], divergence.scaled[~far]]
    low = divergence.low(np.array([group.mean() for group in groups])) > 0.5
    if low[0] == low[1]:
        return not low[0]
    spreads = [group.std() or 0.1 for group in groups]
    return bool(spreads[low.argmin()] / spreads[low.argmax()] < 0.65)


def taken_over(c: int, centroids: dict[int, np.ndarray], sizes: dict[int, int]) -> bool:
    """Whether the centroid of `c` is really that of another class, which has more confident scans."""
    own = centroids[c]
    k = max((k for k in centroids if k != c), key=lambda k: own @ centroids[k])
    alike = abs(1 - np.exp(own @ centroids[k] - own @ own)) < 0.1
    return bool(alike and sizes[c] < sizes[k] and unit(own) @ unit(centroids[k]) > 0.5)


@dataclass(frozen=True)
class Selection:
    """The outcome of selection: each scan's posterior of the kept group and both scores, and each class's rule."""

    belief: np.ndarray
    divergence: np.ndarray
    closeness: np.ndarray
    rules: dict[int, Rule]


def select(features: np.ndarray, predicted: np.ndarray, labels: np.ndarray) -> Selection:
    """Judge each class's scans among themselves. A scan keeps its label if its belief is over one half."""
    members = {c: labels == c for c in range(predicted.shape[1]) if (labels == c).sum() >= FEWEST_IN_CLASS}
    units = unit(features - features[labels >= 0].mean(axis=0))
    sure = {c: confident(predicted[rows]) for c, rows in members.items()}
    centroids = {c: units[members[c]][mask].mean(axis=0) for c, (_, mask) in sure.items()}
    sizes = {c: int(mask.sum()) for c, (_, mask) in sure.items()}
    found = Selection(np.ones(len(labels)), np.full(len(labels), np.nan), np.full(len(labels), np.nan), {})
    for c, rows in members.items():
        found.divergence[rows], found.closeness[rows] = (
            weighted_divergence(predicted[rows], c),
            units[rows] @ centroids[c],
        )
        by_divergence = fit_two_gaussians(found.divergence[rows])
        by_closeness = (
            fit_two_gaussians(found.closeness[rows]) if len(centroids) > 1 and sure[c][0] in centroids else None
        )
        rule: Rule = "kept"
        if by_closeness and not (by_divergence and prefers_divergence(by_divergence, by_closeness)):
            rule = "acd_far" if taken_over(c, centroids, sizes) else "acd_near"
            belief = by_closeness.low() if rule == "acd_far" else 1 - by_closeness.low()
        elif by_divergence:
            rule, belief = "wjsd", by_divergence.low()
        if rule != "kept" and (belief > 0.5).sum() >= _FEWEST_KEPT:
            found.belief[rows], found.rules[c] = belief, rule
    return found
