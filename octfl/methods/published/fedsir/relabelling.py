"""Which labels a noisy site changes: the paper's two spectral tests, and the guards that we add to them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from octfl.audit.proposal import NO_LABEL
from octfl.methods.published.fedsir.spectral import Subspace


class Relabelling(NamedTuple):
    """The outcome of relabelling. Every array has the shape (N,).

    Attributes:
        settled: Whether the tests chose the scan's label. An unsettled scan keeps its given one.
        suspects: The class that they chose for a scan whose label may not move, and `NO_LABEL` elsewhere.
    """

    labels: np.ndarray
    settled: np.ndarray
    suspects: np.ndarray
    scores: dict[str, np.ndarray]


def _spectral_scores(
    features: np.ndarray, subspaces: Mapping[int, Subspace], classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each scan's alignment with each class and its residual there, both (N, C). NaN for a class without a subspace."""
    norms = np.maximum(np.linalg.norm(features, axis=1), 1e-300)
    alignment = np.full((len(features), classes), np.nan)
    residual = np.full((len(features), classes), np.nan)
    for label, subspace in subspaces.items():
        alignment[:, label] = np.abs(features @ subspace.direction) / norms
        residual[:, label] = np.sqrt(((features @ subspace.residual.T) ** 2).mean(axis=1))
    return alignment, residual


def relabel(
    features: np.ndarray,
    probabilities: np.ndarray,
    given: np.ndarray,
    subspaces: Mapping[int, Subspace],
    *,
    margin: float = 0,
    confidence: float | None = None,
) -> Relabelling:
    """Give a scan the class that it both aligns with best and leaves the least residual in.

    No label leaves a class without a subspace. If only this site holds the class, the reference model has not learnt
    it either, and can be sure of another class for a scan whose label is right.

    Args:
        probabilities: The reference model's, (N, C).
        margin: The share by which the least residual must lie below the next.
        confidence: The probability that the class needs. Without it, no scan is a suspect.
    """
    alignment, residual = _spectral_scores(features.astype(np.float64), subspaces, probabilities.shape[1])
    rows = np.arange(len(features))
    best = np.nanargmax(alignment, axis=1)
    scores = {
        "alignment": alignment[rows, best],
        "residual": residual[rows, best],
        "alignment_recorded": alignment[rows, given],
        "residual_recorded": residual[rows, given],
    }
    ordered = np.sort(residual, axis=1)
    is_clear = (best == np.nanargmin(residual, axis=1)) & (ordered[:, 0] <= (1 - margin) * ordered[:, 1])
    may_move = np.isin(given, list(subspaces))
    suspects = np.full(len(features), NO_LABEL)
    if confidence is not None:
        scores["confidence"] = probabilities[rows, best]
        is_clear &= scores["confidence"] >= confidence
        suspects = np.where(is_clear & ~may_move & (given != NO_LABEL), best, NO_LABEL)
    settled = is_clear & may_move
    return Relabelling(np.where(settled, best, given), settled, suspects, scores)
