"""How much scans and classes resemble each other, by the label check's features and the true labels."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from octfl.common.progress import log
from octfl.data.cache.store import Cache, user_cache
from octfl.data.cases import case_numbers, members
from octfl.data.records import Scan
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.classes import class_moments, enough_patients, pairwise_auc
from octfl.methods.ridge import regression
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder


def class_scores(folder: Path, scans: Sequence[Scan], labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Score each scan for each class, (N, C), by a classifier of the other patients. A case's slices get their mean."""
    embed = Embedder(folder, scans, Cache(user_cache()), choose_compute("auto"))
    features = embed(DINOV2, trunk_weights(DINOV2, "imagenet"), np.arange(len(scans)))
    weights = regression.patient_weights(groups)
    targets = one_hot(labels, labels.max() + 1)
    mean, scale = regression.mean_and_scale(regression.power_sums(features, weights))
    inputs = regression.standardised(features, mean, scale)
    classifier = regression.LeavePatientOut(inputs, groups, weights, regression.second_moments(inputs, weights))
    scores = classifier.scores(np.zeros((inputs.shape[1], targets.shape[1])), targets)
    for rows in members(case_numbers(scans)):
        scores[rows] = scores[rows].mean(axis=0)
    return scores


def look_alike_pairs(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: list[str]) -> dict[str, str]:
    """Pair off the classes, those that are hardest to tell apart first. Classes of few patients come last."""
    targets = one_hot(labels, len(classes))
    weights = regression.patient_weights(groups)
    rare = ~enough_patients(weights**2 @ targets)
    auc = pairwise_auc(class_moments(scores, targets * weights[:, None]))
    order = auc + rare + rare[:, None]
    pairs = {}
    paired: set[int] = set()
    for first, second in sorted(combinations(range(len(classes)), 2), key=lambda pair: order[pair]):
        if paired.isdisjoint((first, second)):
            pairs[classes[first]] = classes[second]
            paired |= {first, second}
    log.info("Look-alike classes: %s", "; ".join(f"{first} and {second}" for first, second in pairs.items()))
    return pairs
