"""Withholding small cells, in such a way that no subtraction gives them back.

A cell is the patients of one class at one site, or in one subgroup. The results of each class over all its cells are
published, and no other total covers a withheld cell. So it is enough that each class withholds either no patient, or
enough of them.
"""

from collections.abc import Mapping

import numpy as np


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


def classes_of_site(
    site: str, large: Mapping[str, np.ndarray], small: np.ndarray, least: int, *, rows_known: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The masks, (C,), of a site's classes that go into the pooled scores, and of those that its own scores show.

    Args:
        large: Each site's patients in the classes of which it has enough to report on.
        small: The patients of all sites in their other classes.
        rows_known: Whether the large cells are published already, so that none can be withheld to hide small ones.
    """
    if rows_known:
        own = large[site] > 0
        return own | (small >= least), own
    sites = sorted(large)
    patients = np.stack([large[name] for name in sites])
    pooled = patients.sum(axis=0) + small >= least
    return pooled, shown_cells(patients, small, least)[sites.index(site)]
