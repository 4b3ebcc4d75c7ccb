"""Refusing a split that no run could use, before anything is written."""

import numpy as np

from octfl.common.errors import InputError
from octfl.experiments.split.partition import TEST
from octfl.federation.client.joining import fewest_scans
from octfl.federation.config import SiteConfig


def require_runnable(
    classes: list[str], labels: np.ndarray, labelled: np.ndarray, place: np.ndarray, sizes: np.ndarray
) -> None:
    """Refuse a split with too few labels or classes. Each array has an entry for each scan or case.

    Args:
        labels: The recorded label.
        labelled: Whether that label is written.
        place: The site's number, or `TEST`.
        sizes: The number of slices.
    """
    training = labelled & (place != TEST)
    min_scans = fewest_scans(SiteConfig.model_fields["min_class_count"].default)
    if np.bincount(place[training], sizes[training]).max() < min_scans:
        raise InputError(f"No site would have {min_scans} labelled scans. Raise --labelled-share, or lower --sites.")
    remedy = "Lower --rate, --noisy-share or --test-share"
    at_sites = np.unique(labels[training])
    if len(at_sites) < 2:
        only = classes[at_sites[0]]
        raise InputError(f"The sites' only label would be '{only}', and a run needs two classes. {remedy}.")
    only_in_test = np.setdiff1d(labels[place == TEST], at_sites)
    if len(only_in_test):
        raise InputError(f"The test set would hold '{classes[only_in_test[0]]}', and no site that label. {remedy}.")
