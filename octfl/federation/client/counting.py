"""Counting a model's answers at a site, so that the gate's withholding cannot bias the site's own score."""

from typing import Any

import numpy as np

from octfl.audit.store import NO_LABEL
from octfl.federation.client.gate import Aggregate, CountTable
from octfl.federation.client.site import Site
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.training.loop import count_table


def has_held_back(site: Site[Any]) -> bool:
    """Whether the site holds back enough labelled scans for a score to leave."""
    return bool((site.labels.held_back != NO_LABEL).sum() >= site.min_class_count)


def count_answers(site: Site[Any], labels: np.ndarray, predictions: np.ndarray, *, held_back: bool) -> SiteCounts:
    """Count the predictions against the labels, both (N,), for the scans that have a label.

    Classes that are too small to report are pooled. If the pool is too small as well, the next smallest class joins
    it (complementary suppression), so that the score covers every scan and no subtraction gives a small class's. That
    cannot be done for held-back scans, whose rows each evaluation has already sent.
    """
    labelled = labels != NO_LABEL
    rows = count_table(labels[labelled], predictions[labelled], site.classes)
    sizes = rows.sum(axis=1)
    pooled = sizes < site.min_class_count
    if not held_back and 0 < sizes[pooled].sum() < site.min_class_count:
        pooled[np.where(pooled, np.inf, sizes).argmin()] = True
    return SiteCounts(
        held_back=held_back,
        scans=sizes.sum(),
        table=CountTable(rows=np.where(pooled[:, None], 0, rows)),
        rest=Aggregate(count=sizes[pooled].sum(), values=rows.diagonal()[pooled].sum(keepdims=True)),
    )
