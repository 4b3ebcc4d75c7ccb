"""Models of formats 1 and 2, and the models inside checkpoints of the same releases.

Those releases stated neither that a trunk is frozen nor, in a checkpoint, which head a model has. They also stored a
private run's head as a ridge head, with a projection in place of the inverse of the second moments. A ridge
head held that inverse, which tells which scans it was fitted to, so it is dropped on reading.
"""

from collections.abc import Mapping
from typing import Any

_USUAL_UNFAMILIAR_ABOVE = 1.45
"""Stands in for the threshold of an earlier ridge head, which was one on leverage.

The 95th percentile of the mean square was 1.42 to 1.45 on Kermany and OCTDL.
"""
_KIND_BY_TENSOR = {
    "head.discriminants": "mahalanobis",
    "head.prototypes": "prototypes",
    "head.0.weight": "projector",
    "head.inverse": "ridge",
}


def upgrade_1_to_2(record: dict[str, Any]) -> dict[str, Any]:
    """Format 2 only added encoders and heads."""
    return record


def upgrade_2_to_3(record: dict[str, Any]) -> dict[str, Any]:
    """Name a frozen trunk as one, and a private run's head as logistic."""
    if record.get("head") != "ridge":
        return record
    head = "logistic" if "epsilon" in record else "ridge"
    return record | {"backbone": f"frozen:{record.get('backbone')}", "head": head}


def upgrade_tensors(head: str, weights: dict[str, Any]) -> dict[str, Any]:
    """Drop an earlier head's `inverse`. No probability depends on it."""
    if "head.inverse" not in weights:
        return weights
    import numpy as np  # every command imports this module, and some start without NumPy

    kept = {name: array for name, array in weights.items() if name != "head.inverse"}
    if head == "ridge":
        return kept | {"head.unfamiliar_above": np.array([_USUAL_UNFAMILIAR_ABOVE], np.float32)}

    # A private head's matrix is the projection I - d·dᵀ, and today's holds the direction d.
    projection = weights["head.inverse"][:-1, :-1].astype(np.float64)
    outer_product = np.eye(len(projection)) - projection
    row = outer_product[outer_product.diagonal().argmax()]
    direction = row / np.linalg.norm(row)
    kept.pop("head.shift", None)
    return kept | {"head.direction": direction.astype(np.float32)}


def _guess_head_kind(weights: Mapping[str, object]) -> str:
    """The kind of head that the names of the tensors suggest."""
    return next((kind for name, kind in _KIND_BY_TENSOR.items() if name in weights), "linear")


def upgrade_state(state: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Add `head_kind` to the method's state in a checkpoint of format 1."""
    weights = state.get("weights")
    if not weights:
        return state
    kind = _guess_head_kind(weights)
    if kind == "ridge" and settings.get("epsilon"):
        kind = "logistic"
    return state | {"weights": upgrade_tensors(kind, weights), "head_kind": kind}
