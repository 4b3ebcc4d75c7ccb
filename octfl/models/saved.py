"""The model folder of a run: weights, and what is needed to use them."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from octfl.data.records import Preparation
from octfl.files import write_atomic, write_json
from octfl.models.weights import Weights


def model_hash(weights: Weights) -> str:
    """SHA-256 of the weights as `model.safetensors` would store them."""
    return hashlib.sha256(save(weights)).hexdigest()


def save_model(
    folder: Path,
    weights: Weights,
    *,
    backbone: str,
    classes: Sequence[str],
    preparation: Preparation,
    origin: Mapping[str, Any],
) -> None:
    """Write `model.safetensors` and `model.json`. `origin` says which run and labels gave the model."""
    write_atomic(folder / "model.safetensors", save(weights))
    write_json(
        folder / "model.json",
        {
            "classes": list(classes),
            "backbone": backbone,
            "head": "linear",
            "prepare": preparation.mode,
            "image_size": preparation.size,
            "sha256": model_hash(weights),
            **origin,
        },
    )
