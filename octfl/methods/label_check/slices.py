"""Training targets and weights where a label does not give a scan's class: the slices of a case, and coarse labels."""

from typing import Any

import numpy as np

from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Record
from octfl.methods.label_check.cases import Cases

SLICE_WEIGHTING = "less weight for the slices of a case that do not show its diagnosis, where they have no soft target"
_MEMORY_KEY = "looks of slices"  # stored in saved rounds
_FINE_CLASSES_KEY = "fine classes"


class _SliceLikelihoods(Record):
    """The check's class log-likelihoods for every scan, (N, C), stored as `looks`, and the healthy class."""

    looks: np.ndarray
    healthy: int


class _FineClasses(Record):
    """The check's class probabilities for every scan, (N, C), given that its label is right."""

    probabilities: np.ndarray


def remember_fine_classes(site: Site[Any], probabilities: np.ndarray) -> None:
    """Keep how each coarse label divides among its classes, for the later rounds."""
    site.remember(_FINE_CLASSES_KEY, _FineClasses(probabilities=probabilities.astype(np.float32)))


def _labels_in_force(site: Site[Any]) -> np.ndarray:
    """The labels in force as targets, (N, C). A coarse one is divided as the check found likely."""
    fine = site.recall(_FINE_CLASSES_KEY, _FineClasses)
    shares = site.labels.allowed_now * (fine.probabilities + 1e-6 if fine else np.float32(1))
    return shares / shares.sum(axis=1, keepdims=True).clip(1e-12)


def remember_slice_likelihoods(site: Site[Any], class_log_likelihoods: np.ndarray, healthy: int) -> None:
    """Keep the slices' class log-likelihoods for later rounds, in which a person may have changed a case's label."""
    site.remember(_MEMORY_KEY, _SliceLikelihoods(looks=class_log_likelihoods.astype(np.float32), healthy=healthy))


def training_targets(site: Site[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The targets in force, (N, C), and each scan's weight, (N,).

    A slice without a soft target trains on its case's label, weighted by the probability that it shows that class.
    """
    soft, is_soft = site.labels.targets_and_softness()
    labels = _labels_in_force(site)
    targets = np.where(is_soft[:, None], soft, labels)
    weights = np.ones(len(targets), dtype=np.float32)
    kept = site.recall(_MEMORY_KEY, _SliceLikelihoods)
    if kept is None:
        return targets, weights
    cases = Cases.of_allowed(site.labels.cases, site.labels.allowed_now, kept.healthy)
    shows_label = (cases.targets(kept.looks, labels[cases.first_scan]) * site.labels.allowed_now).sum(axis=1)
    has_hard_label = labels.any(axis=1) & ~is_soft
    return targets, np.where(has_hard_label, shows_label.astype(np.float32), weights)


def class_sizes(site: Site[Any], targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Count the labels in force by class, (C,). Slices and coarse labels count by their `training_targets`."""
    cases = site.labels.cases
    allowed = site.labels.allowed_now
    is_plain = (np.bincount(cases)[cases] == 1) & (allowed.sum(axis=1) == 1)
    by_target = allowed.any(axis=1) & ~is_plain
    return allowed[is_plain].sum(axis=0) + weights[by_target] @ targets[by_target]
