"""How well a site's labels separate its own scans, and how much they therefore count in the first classifier."""

import numpy as np

from octfl.methods.ridge.histograms import BINS, bin_of, value_of
from octfl.methods.ridge.site_fit import SiteFit

LEAST_WEIGHT = 0.05
_POOR_BELOW_SHARE_OF_BEST = 0.75
_FEWEST_AT_FULL_WEIGHT = 2
_FEWEST_POOR = 3
_MOST_SCANS = 1000
_SHUFFLES = 50


def label_separation(
    fit: SiteFit, recorded: np.ndarray, case_of_scan: np.ndarray, rng: np.random.Generator
) -> tuple[float, float | None]:
    """How much more alike two patients' scans are, in percent, if they have the same label. `recorded` is (K, C).

    Also returns the z-score of that among shuffles of the cases' labels, or None if the site has one label.
    """
    sample = rng.permutation(len(case_of_scan))[:_MOST_SCANS]
    cases, case_of_sample = np.unique(case_of_scan[sample], return_inverse=True)
    labels = recorded[cases]
    groups = fit.scans.groups[sample]
    pairs = (groups[:, None] != groups).astype(np.float32)
    if (labels == labels[:1]).all() or not pairs.any():
        return 0, None
    x = fit.x[sample]
    products = x @ fit.regression.inverse @ x.T
    excess = (products - np.average(products, weights=pairs)) * pairs / np.diag(products).mean()

    def excess_within_labels(case_labels: np.ndarray) -> float:
        rows = case_labels[case_of_sample].astype(np.float32)
        return float(np.vdot(rows, excess @ rows) / max(np.vdot(rows, pairs @ rows), 1))

    observed = excess_within_labels(labels)
    shuffled = np.array([excess_within_labels(rng.permutation(labels)) for _ in range(_SHUFFLES)])
    return 100 * observed, float((observed - shuffled.mean()) / (shuffled.std() + 1e-7))


def poor_sites(separations: np.ndarray) -> tuple[int, float] | None:
    """The first bin of separation that is not poor, and the best separation. None unless several sites are poor.

    A few poor sites cannot mislead the classifier, and weighing one down would show the others its class sums. For
    the same reason, no site is ever alone at full weight.

    Args:
        separations: The histogram of the sites' separations.
    """
    best_first = np.repeat(np.arange(BINS), separations.round().astype(int))[::-1]
    if len(best_first) < _FEWEST_AT_FULL_WEIGHT + _FEWEST_POOR:
        return None
    best = value_of(best_first[0])
    limit = min(int(bin_of(_POOR_BELOW_SHARE_OF_BEST * best)), best_first[_FEWEST_AT_FULL_WEIGHT - 1])
    return (limit, best) if (best_first < limit).sum() >= _FEWEST_POOR else None


def first_weight(separation: float, separations: np.ndarray) -> float | None:
    """The weight of a site with that `separation` in the first classifier. None if all sites count alike."""
    poor = poor_sites(separations)
    if poor is None:
        return None
    limit, best = poor
    return 1 if bin_of(separation) >= limit else max((separation / best) ** 3, LEAST_WEIGHT)
