"""Training targets and weights for the slices of a case, not all of which show its diagnosis."""

from typing import Any

import numpy as np

from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Record
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.cases import Cases

SLICE_WEIGHTING = "less weight for the slices of a case that do not show its diagnosis, where they have no soft target"
_MEMORY_KEY = "looks of slices"  # stored in saved rounds


class _SliceLikelihoods(Record):
    """The check's class log-likelihoods for every scan, (N, C), stored as `looks`, and the healthy class."""

    looks: np.ndarray
    healthy: int


def remember_slice_likelihoods(site: Site[Any], class_log_likelihoods: np.ndarray, healthy: int) -> None:
    """Keep the slices' class log-likelihoods for later rounds, in which a person may have changed a case's label."""
    site.remember(_MEMORY_KEY, _SliceLikelihoods(looks=class_log_likelihoods.astype(np.float32), healthy=healthy))


def training_targets(site: Site[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The targets in force, (N, C), and each scan's weight, (N,).

    A slice without a soft target trains on its case's label, weighted by the probability that it shows that class.
    """
    targets, is_soft = site.labels.targets_and_softness()
    weights = np.ones(len(targets), dtype=np.float32)
    kept = site.recall(_MEMORY_KEY, _SliceLikelihoods)
    if kept is None:
        return targets, weights
    cases = Cases(site.labels.cases, site.labels.current, kept.healthy)
    labels = one_hot(site.labels.current, site.classes)
    shows_label = (cases.targets(kept.looks, labels[cases.first_scan]) * labels).sum(axis=1)
    has_hard_label = labels.any(axis=1) & ~is_soft
    return targets, np.where(has_hard_label, shows_label.astype(np.float32), weights)


def class_sizes(site: Site[Any], targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Count the labels in force by class, (C,). The slices of cases count by their `training_targets`."""
    cases = site.labels.cases
    labels = site.labels.current
    is_slice = (np.bincount(cases)[cases] > 1) & (labels >= 0)
    single_scans = site.class_counts() - np.bincount(labels[is_slice], minlength=site.classes)
    return single_scans + weights[is_slice] @ targets[is_slice]
