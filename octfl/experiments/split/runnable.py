"""Refusing a split that no run could use, before anything is written."""

import numpy as np

from octfl.common.errors import InputError
from octfl.experiments.split.partition import TEST
from octfl.federation.client.joining import fewest_scans
from octfl.federation.config import SiteConfig


def require_runnable(
    classes: list[str], labels: np.ndarray, kept: np.ndarray, place: np.ndarray, sizes: np.ndarray
) -> None:
    """Each array has an entry for each scan or case: its recorded label, whether that is kept, and its slices."""
    taught, least = kept & (place != TEST), fewest_scans(SiteConfig.model_fields["min_class_count"].default)
    if np.bincount(place[taught], sizes[taught]).max() < least:
        raise InputError(f"No site would have {least} labelled scans. Raise --labelled-share, or lower --sites.")
    remedy = "Lower --rate, --noisy-share or --test-share"
    if len(learnt := np.unique(labels[taught])) < 2:
        raise InputError(
            f"The sites' only label would be '{classes[learnt[0]]}', and a run needs two classes. {remedy}."
        )
    if len(strange := np.setdiff1d(labels[place == TEST], learnt)):
        raise InputError(f"The test set would hold '{classes[strange[0]]}', and no site that label. {remedy}.")
