"""Choosing the patients whose scans keep their labels."""

import numpy as np

from octfl.experiments.split.partition import TEST


def keep_labels(
    labels: np.ndarray, groups: np.ndarray, place: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Build an (N,) mask that is true for the test set, and for the scans of `share` of the sites' patients.

    It is a systematic sample, so each site and each of its classes gives about that share. A class that the sample
    misses gets one more patient, since a run could not be scored on it otherwise.
    """
    _, first_scans = np.unique(groups, return_index=True)
    first_scans = rng.permutation(first_scans[place[first_scans] != TEST])
    by_site_and_class = np.lexsort((labels[first_scans], place[first_scans]))
    patients = groups[first_scans[by_site_and_class]]
    running_total = np.arange(len(patients) + 1) * share + rng.random()
    chosen = np.diff(np.floor(running_total)) > 0
    kept = np.isin(groups, patients[chosen])
    for missed in np.setdiff1d(labels[place != TEST], labels[kept]):
        kept |= groups == rng.choice(groups[(labels == missed) & (place != TEST)])
    return kept | (place == TEST)
