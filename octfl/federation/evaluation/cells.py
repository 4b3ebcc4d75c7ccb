"""Withholding small cells, in such a way that no subtraction gives them back.

A cell is the patients of one class at one site, or in one subgroup. The results of each class over all its cells are
published, so each class must withhold either no patient, or enough of them. In a training run, a site's own score also
adds up its withheld cells, which `poolable_beside_scores` allows for.
"""

from collections.abc import Mapping

import numpy as np

_MOST_CLASSES = 12
"""Every set of this many classes is checked. A later class is never pooled beside the sites' own scores."""


def shown_cells(patients: np.ndarray, never_shown: np.ndarray, least: int) -> np.ndarray:
    """Choose the cells to show. Where a class withholds too few patients, its smallest other cell is withheld too.

    Args:
        patients: Shape (R, C). The patients in each cell.
        never_shown: Shape (C,). The patients that the published totals cover, and that are in none of the cells.

    Returns:
        A mask of shape (R, C).
    """
    shown = patients >= least
    withheld = never_shown + (patients * ~shown).sum(axis=0)
    for c in np.flatnonzero((withheld > 0) & (withheld < least) & shown.any(axis=0)):
        shown[np.where(shown[:, c], patients[:, c], np.inf).argmin(), c] = False
    return shown


def class_sets(classes: int) -> np.ndarray:
    """Shape (S, C). A mask for every set of the first `_MOST_CLASSES` classes."""
    numbers = np.arange(2 ** min(classes, _MOST_CLASSES))
    return (numbers[:, None] >> np.arange(classes).clip(max=_MOST_CLASSES)) % 2 == 1


def patients_left(labels: np.ndarray, patients: np.ndarray, classes: int) -> np.ndarray:
    """Shape (S,). For each of the `class_sets`, the fewest of a site's patients that a subtraction can leave.

    The total of those classes covers the site's cases inside the set. Taking away the site's own score leaves its cases
    outside the set instead.

    Args:
        labels: Shape (K,). Those of the cases that the site's own score adds up.
        patients: Shape (K,). Each case's patient.
    """
    distinct, numbers = np.unique(patients, return_inverse=True)
    has_class = np.zeros((len(distinct), classes), dtype=bool)
    has_class[numbers, labels] = True
    kinds, counts = np.unique(has_class, axis=0, return_counts=True)
    sets = class_sets(classes)
    return np.minimum((sets @ kinds.T) @ counts, (~sets @ kinds.T) @ counts)


def poolable_beside_scores(left: np.ndarray, classes: int, least: int) -> np.ndarray:
    """Choose the classes whose withheld cells may be pooled, although their sites' own scores add them up as well.

    While some set of pooled classes could leave only a few patients, its smallest class is taken out of the pool.

    Args:
        left: The total of those sites' `patients_left`.

    Returns:
        A mask of shape (C,).
    """
    sets = class_sets(classes)
    alone = sets.sum(axis=1) == 1
    sizes = left[alone] @ sets[alone]
    poolable = sets.sum(axis=0) > 0
    for revealing in sets[(left > 0) & (left < least)]:  # a set comes after its subsets
        if poolable[revealing].all():
            poolable[np.where(revealing, sizes, np.inf).argmin()] = False
    return poolable


def classes_of_site(
    site: str, large: Mapping[str, np.ndarray], small: np.ndarray, least: int
) -> tuple[np.ndarray, np.ndarray]:
    """The masks, (C,), of a site's classes that go into the pooled scores, and of those that its own scores show.

    Args:
        large: Each site's patients in the classes of which it has enough to report on.
        small: The patients of all sites in their other classes.
    """
    sites = sorted(large)
    patients = np.stack([large[name] for name in sites])
    pooled = patients.sum(axis=0) + small >= least
    return pooled, shown_cells(patients, small, least)[sites.index(site)]
