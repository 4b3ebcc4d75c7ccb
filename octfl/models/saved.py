"""The model folder of a run: the weights, and in `model.json` their description."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from safetensors.numpy import load, save

from octfl.common.errors import InputError
from octfl.data.class_map import ClassMap, ClassMapSetting
from octfl.data.records import BAND, Preparation
from octfl.models.backbones import Classifier
from octfl.models.frozen import FROZEN
from octfl.models.heads import HEADS
from octfl.models.referral import Referral
from octfl.models.volume_rule import VolumeRule
from octfl.models.weights import Weights, network_of
from octfl.storage.files import read_mapping, write_atomic, write_json
from octfl.storage.migrations.model import upgrade_tensors
from octfl.storage.versions import Version


def _stored(weights: Weights) -> bytes:
    """Serialise weights in C order, since safetensors copies memory as it lies and would scramble a transpose."""
    return save({name: np.asarray(array, order="C") for name, array in weights.items()})


def model_hash(weights: Weights) -> str:
    """SHA-256 of the weights as `model.safetensors` would store them."""
    return hashlib.sha256(_stored(weights)).hexdigest()


def save_model(
    folder: Path,
    weights: Weights,
    *,
    backbone: str,
    head: str,
    classes: Sequence[str],
    preparation: Preparation,
    origin: Mapping[str, Any],
    class_map: ClassMapSetting | None = None,
) -> None:
    """Write `model.safetensors` and `model.json`.

    Args:
        backbone: The encoder's name: one of `BACKBONES`, `timm:NAME` or `frozen:TRUNK`.
        head: The head's kind, a key of `HEADS`.
        origin: Which run and labels gave the model.
        class_map: That of the run, by which the model is scored too.
    """
    content = _stored(weights)
    record = {
        "classes": list(classes),
        "backbone": backbone,
        "head": head,
        "prepare": preparation.mode,
        "image_size": preparation.size,
        "sha256": hashlib.sha256(content).hexdigest(),
        **origin,
    }
    if class_map:
        record["class_map"] = class_map
    write_atomic(folder / "model.safetensors", content)
    write_json(folder / "model.json", record, Version.MODEL)


@dataclass(frozen=True)
class SavedModel:
    """A model ready for use. `network` is in evaluation mode, on the CPU; `record` is all of `model.json`."""

    network: Classifier
    classes: list[str]
    preparation: Preparation
    record: dict[str, Any]
    folder: Path

    @property
    def volume_rule(self) -> VolumeRule | None:
        """The rule for volumes that the model was trained with, if any."""
        try:
            return VolumeRule.from_record(self.record)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.folder / 'model.json'} has a damaged 'volume_rule'. Restore it.") from error

    @property
    def referral(self) -> Referral | None:
        """The rule for referral, if the model was trained with `referable`."""
        try:
            return Referral.from_record(self.record)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.folder / 'model.json'} has a damaged 'referral'. Restore it.") from error

    @property
    def class_map(self) -> ClassMap:
        """The `class_map` that the model was trained with."""
        try:
            class_map = ClassMap(TypeAdapter(ClassMapSetting).validate_python(self.record.get("class_map", {})))
            class_map.check()
        except ValueError as error:
            raise InputError(f"{self.folder / 'model.json'} has a damaged 'class_map'. Restore it.") from error
        return class_map


def model_folder(source: Path) -> Path:
    """`source` if it is a model folder, or else the one inside that run's folder."""
    folder = source if (source / "model.json").exists() else source / "model"
    if not (folder / "model.json").exists() or not (folder / "model.safetensors").exists():
        raise InputError(
            f"{source} holds no model. Give the folder of a finished run that trains one, or its model/ folder."
        )
    return folder


def read_record(folder: Path) -> dict[str, Any]:
    """The content of a model folder's `model.json`, in today's format."""
    return read_mapping(folder / "model.json", Version.MODEL)


def runs_behind(record: Mapping[str, Any]) -> list[str]:
    """The run that made a model, and then any whose models it went on from."""
    return [str(run) for run in (record.get("run", "unknown"), *record.get("earlier_runs", []))]


def _suits(preparation: Preparation, backbone: str) -> bool:
    if backbone.startswith(FROZEN):
        return preparation == BAND
    return preparation.mode in ("retina", "retina-mm", "paper") and preparation.size in range(32, 1025)


def load_model(source: Path) -> SavedModel:
    """Read a model folder, or the one inside a run's folder."""
    folder = model_folder(source)
    record = read_record(folder)
    content = (folder / "model.safetensors").read_bytes()
    if hashlib.sha256(content).hexdigest() != record.get("sha256"):
        raise InputError(f"{folder / 'model.safetensors'} does not match the hash in model.json. Copy both again.")
    try:
        preparation = Preparation(record["prepare"], record["image_size"])
        if not _suits(preparation, record["backbone"]):
            raise ValueError(preparation)
        weights = upgrade_tensors(record["head"], load(content))
        network = network_of(record["backbone"], len(record["classes"]), weights, HEADS[record["head"]])
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'model.json'} does not describe the weights beside it. Restore it.") from error
    return SavedModel(network.eval(), record["classes"], preparation, record, folder)
