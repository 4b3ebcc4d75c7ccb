"""Combining the sites' models."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import ModelWeights, Times
from octfl.models.weights import Weights


class Update(Record):
    """A site's model after training, its number of labelled scans, and its mean loss in training."""

    weights: Annotated[ModelWeights, Times("scans")]
    scans: int
    loss: Annotated[float, Times("scans")]


def _is_float(array: np.ndarray) -> bool:
    return bool(np.issubdtype(array.dtype, np.floating))


def average(models: Sequence[Weights], shares: Sequence[float]) -> Weights:
    """The weighted mean of every floating-point tensor. Integer buffers come from the largest share."""
    total = float(sum(shares))
    result = {}
    for name, array in models[int(np.argmax(shares))].items():
        if not _is_float(array):
            result[name] = array
            continue
        result[name] = np.zeros_like(array)
        for model, share in zip(models, shares, strict=True):
            result[name] += model[name] * float(share / total)
    return result


def mean_of(total: Update, like: Weights) -> Weights:
    """The mean by size, from the sum of some updates, in the types of the tensors `like`."""
    result = {}
    for name, array in total.weights.items():
        mean = array / total.scans
        result[name] = np.asarray(mean if _is_float(like[name]) else np.round(mean), like[name].dtype)
    return result


def distance(a: Weights, b: Weights) -> float:
    """The sum, over the floating-point tensors, of the Euclidean norm of their difference."""
    return sum(float(np.linalg.norm(array - b[name])) for name, array in a.items() if _is_float(array))


def shares_by_size(updates: Mapping[str, Update]) -> dict[str, float]:
    """FedAvg's shares. Sites that had nothing to train on get none."""
    total = sum(update.scans for update in updates.values())
    return {site: update.scans / total for site, update in updates.items() if update.scans}


def shares_by_distance(updates: Mapping[str, Update], clean: Sequence[str], noisy: Sequence[str]) -> dict[str, float]:
    """Shares in proportion to n·exp(−d), with d a noisy site's distance to the nearest clean model, at most 1."""
    anchors = [updates[site].weights for site in clean if site in updates]
    gaps = {s: min(distance(updates[s].weights, a) for a in anchors) for s in noisy if s in updates and anchors}
    widest = max(gaps.values(), default=0) or 1
    raw = {site: share * np.exp(-gaps.get(site, 0) / widest) for site, share in shares_by_size(updates).items()}
    return {site: float(share / sum(raw.values())) for site, share in raw.items()}


def combine(updates: Mapping[str, Update], shares: Mapping[str, float], otherwise: Weights) -> Weights:
    """The average of the updates that have a share, or `otherwise` if none has."""
    return average([updates[site].weights for site in shares], list(shares.values())) if shares else otherwise


def measures(updates: Mapping[str, Update], shares: Mapping[str, float]) -> dict[str, object]:
    """The metrics of a round of averaging: the mean loss, and each site's loss and share."""
    by_size = shares_by_size(updates)
    return {
        "loss": sum(updates[site].loss * share for site, share in by_size.items()) if by_size else None,
        "site_loss": {site: updates[site].loss for site in by_size},
        "site_share": dict(shares),
    }
