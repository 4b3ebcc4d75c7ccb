"""Counting a model's answers at a site, so that the gate's withholding cannot bias the site's own score."""

from typing import Any

import numpy as np

from octfl.audit.store import NO_LABEL
from octfl.evaluation.counts import count_table
from octfl.federation.client.patients import patients_by_class, patients_in
from octfl.federation.client.site import Site
from octfl.federation.privacy.gate import Aggregate, CountTable
from octfl.federation.protocol.site_counts import SiteCounts


def has_held_back(site: Site[Any]) -> bool:
    """Whether the site holds back enough patients with labels for a score to leave."""
    return patients_in(site.held_back_groups[site.labels.held_back != NO_LABEL]) >= site.min_class_count


def count_answers(
    site: Site[Any], labels: np.ndarray, predictions: np.ndarray, *, held_back: bool, groups: np.ndarray | None = None
) -> SiteCounts:
    """Count the predictions against the labels, both (N,), for the scans that have a label.

    Classes of too few patients to report are pooled. If the pool is too small as well, the next smallest class joins
    it (complementary suppression), so that the score covers every scan and no subtraction gives a small class's. That
    cannot be done for held-back scans, whose rows each evaluation has already sent.

    Args:
        groups: Each scan's patient, if these are not all of the site's training scans or all of its held-back ones.
    """
    if groups is None:
        groups = site.held_back_groups if held_back else site.groups
    labelled = labels != NO_LABEL
    labels, groups = labels[labelled], groups[labelled]
    rows = count_table(labels, predictions[labelled], site.classes)
    sizes, patients = rows.sum(axis=1), patients_by_class(labels, groups, site.classes)
    pooled = patients < site.min_class_count
    if not held_back and 0 < patients_in(groups[pooled[labels]]) < site.min_class_count:
        pooled[np.where(pooled, np.inf, patients).argmin()] = True
    return SiteCounts(
        held_back=held_back,
        scans=sizes.sum(),
        table=CountTable(rows=np.where(pooled[:, None], 0, rows), patients=patients),
        rest=Aggregate(
            count=sizes[pooled].sum(),
            values=rows.diagonal()[pooled].sum(keepdims=True),
            patients=patients_in(groups[pooled[labels]]),
        ),
    )
