"""Per-class means of per-scan values, in the form in which they may leave a site."""

from collections.abc import Iterable

import numpy as np

from octfl.federation.privacy.gate import Aggregate


def class_means(values: np.ndarray, labels: np.ndarray) -> dict[int, Aggregate]:
    """The mean of `values`, (N, D), for each class among `labels`. The gate withholds those over too few scans."""
    members = {c: labels == c for c in np.unique(labels[labels >= 0]).tolist()}
    return {c: Aggregate(count=rows.sum(), values=values[rows].mean(axis=0)) for c, rows in members.items()}


def pooled_means(reports: Iterable[dict[int, Aggregate]]) -> dict[int, np.ndarray]:
    """Each class's mean over all the scans that the sites reported on."""
    by_class: dict[int, list[Aggregate]] = {}
    for report in reports:
        for c, mean in report.items():
            by_class.setdefault(c, []).append(mean)
    return {
        c: np.average([mean.values for mean in means], axis=0, weights=[mean.count for mean in means])
        for c, means in by_class.items()
    }
