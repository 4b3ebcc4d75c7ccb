"""TABASCO's sample selection: two scores for each scan, and the choice between them for each class.

The scores are the weighted Jensen-Shannon divergence (WJSD) of a prediction from the label, and the adaptive centroid
distance (ACD), which despite its name is a similarity to the class's centroid.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from octfl.methods.common.mixtures import TwoGaussians, fit_two_gaussians
from octfl.methods.common.vectors import unit
from octfl.training.losses import jensen_shannon

Rule = Literal["wjsd", "acd_near", "acd_far", "kept"]
MIN_SCANS_IN_CLASS = 10
_MIN_SCANS_KEPT = 2
_SPREAD_RATIO = 0.65


@dataclass(frozen=True)
class Selection:
    """The outcome of sample selection.

    Attributes:
        clean_probability: Shape (N,). A scan keeps its label if this is over one half.
        wjsd, acd: Shape (N,). NaN in a class that is too small to judge.
        rules: The rule that split each class. A class that keeps all its labels has none.
    """

    clean_probability: np.ndarray
    wjsd: np.ndarray
    acd: np.ndarray
    rules: dict[int, Rule]


def weighted_divergence(probabilities: np.ndarray, label: int) -> np.ndarray:
    """WJSD: each prediction's divergence from the class `label`, weighted up where the whole class is mispredicted."""
    one_hot_labels = np.broadcast_to(np.eye(probabilities.shape[1])[label], probabilities.shape)
    mean = probabilities.mean(axis=0)
    scan_ratios = probabilities.max(axis=1) / np.maximum(probabilities[:, label], 1e-12)
    class_ratio = mean.max() / max(mean[label], 1e-12)
    divergences = jensen_shannon(torch.tensor(probabilities), torch.tensor(one_hot_labels)).numpy()
    return np.minimum(scan_ratios, class_ratio) * divergences


def confident_scans(probabilities: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the class that these scans are predicted as on average, and a mask of the most confident ones.

    If no scan stands out, all count as confident.
    """
    mean = probabilities.mean(axis=0)
    top_class = int(mean.argmax())
    confidence = probabilities[:, top_class]
    threshold = (np.maximum(1, confidence / mean[top_class]) * confidence).mean()
    is_confident = (probabilities.argmax(axis=1) == top_class) & (confidence > threshold)
    return top_class, is_confident if is_confident.any() else np.ones_like(is_confident)


def prefers_wjsd(wjsd: TwoGaussians, acd: TwoGaussians) -> bool:
    """Whether WJSD separates the class better than ACD, judged by the WJSD values within ACD's two groups."""
    is_far = acd.low_posterior() > 0.5
    groups = [wjsd.scaled[is_far], wjsd.scaled[~is_far]]
    has_low_wjsd = wjsd.low_posterior(np.array([group.mean() for group in groups])) > 0.5
    if has_low_wjsd[0] == has_low_wjsd[1]:
        return not has_low_wjsd[0]
    spreads = [group.std() or 0.1 for group in groups]
    high_group_spread = spreads[has_low_wjsd.argmin()]
    low_group_spread = spreads[has_low_wjsd.argmax()]
    return bool(high_group_spread / low_group_spread < _SPREAD_RATIO)


def centroid_is_foreign(label: int, centroids: dict[int, np.ndarray], confident_counts: dict[int, int]) -> bool:
    """Whether a class's centroid is really that of the nearest other class, which has more confident scans."""
    own = centroids[label]
    others = [other for other in centroids if other != label]
    nearest = max(others, key=lambda other: own @ centroids[other])
    nearly_equal = abs(1 - np.exp(own @ centroids[nearest] - own @ own)) < 0.1
    same_direction = unit(own) @ unit(centroids[nearest]) > 0.5
    return bool(nearly_equal and same_direction and confident_counts[label] < confident_counts[nearest])


def select(features: np.ndarray, probabilities: np.ndarray, labels: np.ndarray) -> Selection:
    """Split each class's scans into clean and noisy, by whichever score separates them better."""
    masks = {label: labels == label for label in range(probabilities.shape[1])}
    members = {label: mask for label, mask in masks.items() if mask.sum() >= MIN_SCANS_IN_CLASS}
    embeddings = unit(features - features[labels >= 0].mean(axis=0))
    predicted_class = {}
    centroids = {}
    confident_counts = {}
    for label, rows in members.items():
        predicted_class[label], is_confident = confident_scans(probabilities[rows])
        centroids[label] = embeddings[rows][is_confident].mean(axis=0)
        confident_counts[label] = int(is_confident.sum())

    selection = Selection(
        clean_probability=np.ones(len(labels)),
        wjsd=np.full(len(labels), np.nan),
        acd=np.full(len(labels), np.nan),
        rules={},
    )
    rule: Rule
    for label, rows in members.items():
        selection.wjsd[rows] = weighted_divergence(probabilities[rows], label)
        selection.acd[rows] = embeddings[rows] @ centroids[label]
        by_wjsd = fit_two_gaussians(selection.wjsd[rows])
        acd_applies = len(centroids) > 1 and predicted_class[label] in centroids
        by_acd = fit_two_gaussians(selection.acd[rows]) if acd_applies else None
        if by_wjsd and (by_acd is None or prefers_wjsd(by_wjsd, by_acd)):
            rule = "wjsd"
            clean_probability = by_wjsd.low_posterior()
        elif by_acd is None:
            continue
        elif centroid_is_foreign(label, centroids, confident_counts):
            rule = "acd_far"
            clean_probability = by_acd.low_posterior()
        else:
            rule = "acd_near"
            clean_probability = 1 - by_acd.low_posterior()
        if (clean_probability > 0.5).sum() >= _MIN_SCANS_KEPT:
            selection.clean_probability[rows] = clean_probability
            selection.rules[label] = rule
    return selection
