"""Withholding small cells, in such a way that no subtraction gives them back.

A cell is the patients of one class at one site, or in one subgroup. The results of each class over all its cells are
published, so each class must withhold either no patient, or enough of them. In a training run, a site's own score also
adds up its withheld cells, which `poolable_beside_scores` allows for.
"""

from collections.abc import Mapping

import numpy as np
from scipy.sparse.csgraph import connected_components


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


def shared_patients(patients: np.ndarray) -> np.ndarray:
    """Shape (C, C). For each two of a site's classes, the smaller of their numbers of `patients`, (C,)."""
    return np.minimum.outer(patients, patients)


def poolable_beside_scores(shared: np.ndarray, least: int) -> np.ndarray:
    """Choose the classes whose withheld cells may be pooled, although their sites' own scores add them up as well.

    Subtracting some sites' scores from some classes' totals leaves a cell of each site that has classes both among
    those and outside them. So parting two classes leaves at least the patients that they share, and classes that share
    enough are linked into a group. If a group shares any with another, subtracting it whole could leave just those few.
    Its smallest class then stays out of the pool, so that every subtraction parts the group.

    Args:
        shared: The total of those sites' `shared_patients`.

    Returns:
        A mask of shape (C,).
    """
    patients = shared.diagonal()
    poolable = patients >= least
    count, groups = connected_components(shared >= least, directed=False)
    for group in range(count):
        inside = groups == group
        if shared[inside][:, ~inside].any():
            poolable[np.where(inside, patients, np.inf).argmin()] = False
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
