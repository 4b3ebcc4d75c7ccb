"""Per-class means of per-scan values, in the form in which they may leave a site."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from octfl.federation.protocol.statistics import Aggregate


def class_means(values: np.ndarray, labels: np.ndarray) -> dict[int, Aggregate]:
    """The mean of `values`, (N, D), for each class among `labels`. The gate withholds those over too few scans."""
    means = {}
    for label in np.unique(labels[labels >= 0]).tolist():
        in_class = labels == label
        means[label] = Aggregate(count=in_class.sum(), values=values[in_class].mean(axis=0))
    return means


def pooled_means(site_means: Iterable[dict[int, Aggregate]]) -> dict[int, np.ndarray]:
    """Pool the sites' `class_means`, weighted by their numbers of scans."""
    by_class: dict[int, list[Aggregate]] = defaultdict(list)
    for means_at_site in site_means:
        for label, mean in means_at_site.items():
            by_class[label].append(mean)
    return {
        label: np.average([mean.values for mean in means], axis=0, weights=[mean.count for mean in means])
        for label, means in by_class.items()
    }
