"""How well a site's labels separate its own scans, and how much they therefore count in the first classifier."""

import numpy as np

from octfl.methods.ridge.histograms import BINS, bin_of, value_of
from octfl.methods.ridge.site_fit import SiteFit

LEAST_WEIGHT = 0.05
_POOR_BELOW_SHARE_OF_BEST = 0.75
_FEWEST_AT_FULL_WEIGHT = 2
_FEWEST_POOR = 3
_SHUFFLES = 20


def label_separation(
    fit: SiteFit, recorded: np.ndarray, case_of_scan: np.ndarray, rng: np.random.Generator
) -> tuple[float, float | None]:
    """How well the site's other patients predict each label: the slope of their scores on the labels, (K, C).

    The slope is scaled up to the weight of all sites, so that sites of any size compare. Also returns its z-score
    among the slopes of shuffled labels, or None if the site has one label.
    """
    if (recorded == recorded[:1]).all():
        return 0, None
    weights = fit.scans.weights
    orders = [recorded, *(rng.permutation(recorded) for _ in range(_SHUFFLES))]
    labels = np.stack(orders, axis=1)[case_of_scan]
    centred = labels - np.average(labels, axis=0, weights=weights)
    columns = centred.reshape(len(centred), -1)
    scores = fit.regression.scores(np.zeros((fit.x.shape[1], columns.shape[1])), columns).reshape(centred.shape)
    slopes = weights @ (centred * scores).sum(axis=2) / (weights @ (centred**2).sum(axis=2))
    observed = slopes[0]
    shuffled = slopes[1:]
    z = (observed - shuffled.mean()) / (shuffled.std(ddof=1) + 1e-9)
    return float(observed * fit.total_weight / weights.sum()), float(z)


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
