"""How much scans and classes resemble each other, by the label check's features and the true labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from octfl.data.cache.store import Cache, user_cache
from octfl.data.records import Scan
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check import ridge
from octfl.methods.label_check.classes import class_moments, enough_patients, pairwise_auc
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder


def class_scores(folder: Path, scans: Sequence[Scan], labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Shape (N, C). How much each scan looks like each class, to a classifier of the other patients."""
    embed = Embedder(folder, scans, Cache(user_cache()), choose_compute("auto"))
    features = embed(DINOV2, trunk_weights(DINOV2, "imagenet"), np.arange(len(scans)))
    weights, targets = ridge.patient_weights(groups), one_hot(labels, labels.max() + 1)
    x = ridge.standardised(features, *ridge.mean_and_scale(ridge.power_sums(features, weights)))
    classifier = ridge.LeavePatientOut(x, groups, weights, ridge.second_moments(x, weights))
    return classifier.scores(np.zeros((x.shape[1], targets.shape[1])), targets)


def look_alike_pairs(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> list[tuple[int, int]]:
    """Pair off the classes, those that are hardest to tell apart first. Classes of few patients come last."""
    targets, weights = one_hot(labels, scores.shape[1]), ridge.patient_weights(groups)
    rare = ~enough_patients(weights**2 @ targets)
    auc = pairwise_auc(class_moments(scores, targets * weights[:, None])) + rare + rare[:, None]
    pairs: list[tuple[int, int]] = []
    for a, b in sorted(zip(*np.triu_indices(len(auc), 1), strict=True), key=lambda pair: auc[pair]):
        if not any({a, b} & set(pair) for pair in pairs):
            pairs.append((int(a), int(b)))
    return pairs
