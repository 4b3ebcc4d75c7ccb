"""The model folder of a run: weights, and what is needed to use them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from octfl.common.errors import InputError
from octfl.data.records import BAND, Preparation
from octfl.models.backbones import Classifier
from octfl.models.frozen import FrozenClassifier
from octfl.models.heads import head_name
from octfl.models.timm_networks import TIMM
from octfl.models.weights import Weights, network_of
from octfl.storage.files import read_mapping, write_atomic, write_json
from octfl.storage.versions import Version


def _stored(weights: Weights) -> bytes:
    """Serialise weights in C order, since safetensors copies memory as it lies and would scramble a transpose."""
    return save({name: np.asarray(array, order="C") for name, array in weights.items()})


def model_hash(weights: Weights) -> str:
    """SHA-256 of the weights as `model.safetensors` would store them."""
    return hashlib.sha256(_stored(weights)).hexdigest()


def _format(backbone: str, head: object, prepare: str) -> int:
    """The oldest format whose readers can build the model."""
    return 2 if head == "ridge" or backbone.startswith(TIMM) or prepare == "retina-mm" else 1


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
    write_atomic(folder / "model.safetensors", content := _stored(weights))
    write_json(
        folder / "model.json",
        {
            "classes": list(classes),
            "backbone": backbone,
            "head": head_name(weights),
            "prepare": preparation.mode,
            "image_size": preparation.size,
            "sha256": hashlib.sha256(content).hexdigest(),
            **origin,
        },
        _format(backbone, head_name(weights), preparation.mode),
    )


@dataclass(frozen=True)
class SavedModel:
    """A model ready for use. `network` is in evaluation mode, on the CPU; `record` is all of `model.json`."""

    network: Classifier
    classes: list[str]
    preparation: Preparation
    record: dict[str, Any]
    folder: Path

    @property
    def format(self) -> int:
        """The model's format version, which its exports carry too."""
        return _format(self.record["backbone"], self.record.get("head"), self.preparation.mode)


def model_folder(source: Path) -> Path:
    """`source` if it is a model folder, or else the one inside that run's folder."""
    folder = source if (source / "model.json").exists() else source / "model"
    if not (folder / "model.json").exists() or not (folder / "model.safetensors").exists():
        raise InputError(
            f"{source} holds no model. Give the folder of a finished run that trains one, or its model/ folder."
        )
    return folder


def load_model(source: Path) -> SavedModel:
    """Read a model folder, or the one inside a run's folder."""
    folder = model_folder(source)
    record, content = read_mapping(folder / "model.json", Version.MODEL), (folder / "model.safetensors").read_bytes()
    if hashlib.sha256(content).hexdigest() != record.get("sha256"):
        raise InputError(f"{folder / 'model.safetensors'} does not match the hash in model.json. Copy both again.")
    try:
        network = network_of(record["backbone"], len(record["classes"]), load(content))
        preparation = Preparation(record["prepare"], record["image_size"])
        usual = preparation.mode in ("retina", "retina-mm", "paper") and preparation.size in range(32, 1025)
        if not (preparation == BAND if isinstance(network, FrozenClassifier) else usual):
            raise ValueError(preparation)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'model.json'} does not describe the weights beside it. Restore it.") from error
    return SavedModel(network.eval(), record["classes"], preparation, record, folder)
