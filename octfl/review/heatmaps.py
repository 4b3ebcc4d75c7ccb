"""The heat map of a scan. PyTorch is loaded only when someone first asks for one."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from octfl.common.errors import InputError
from octfl.common.startup import importing
from octfl.common.text import fold
from octfl.storage.files import read_mapping
from octfl.storage.versions import Version

if TYPE_CHECKING:
    from octfl.models.saved import SavedModel

_ONE_AT_A_TIME = threading.Lock()


def given_model(source: Path) -> Path:
    """Check that `--model` names a model folder, or a run's."""
    if not any((folder / "model.json").is_file() for folder in (source, source / "model")):
        raise InputError(f"{source} holds no model. Give --model the folder of a finished run, or its model/ folder.")
    return source


def run_model(state: Path, run: str) -> Path:
    """Find a run's model: the site's personal one, or after a simulation the one in the run's folder."""
    for folder in (state / "models" / run, state.resolve().parent.parent / "model"):
        description = folder / "model.json"
        if description.is_file() and read_mapping(description, Version.MODEL).get("run") == run:
            return folder
    raise InputError(
        "A heat map needs this run's model, and this site has no copy. Ask the consortium's lead for the run's "
        "model folder, and restart 'octfl review' with --model."
    )


@lru_cache(maxsize=1)
def _loaded(folder: Path) -> "SavedModel":
    with importing():
        from octfl.models.saved import load_model
    return load_model(folder)


def heatmap(folder: Path, scan: np.ndarray, depth: float | None, label: str | None) -> tuple[Image.Image, str, str]:
    """Tint a scan (values 0 to 1) where the model finds signs of `label`, or of its answer if it lacks that class.

    Returns the picture, the class that it is for, and the model's answer.
    """
    with _ONE_AT_A_TIME:
        saved = _loaded(folder)
        import torch

        from octfl.data.preprocess.retina import prepare, unprepare
        from octfl.models.evidence import evidence, overlay

        image = torch.from_numpy(prepare(scan, saved.preparation, depth)[None] / np.float32(255))
        with torch.no_grad():
            answer = int(saved.network(image[None]).argmax())
        target = next((i for i, name in enumerate(saved.classes) if fold(name) == fold(label or "")), answer)
        heat = unprepare(evidence(saved.network, image, target), scan, saved.preparation, depth)
    return overlay(scan, heat), saved.classes[target], saved.classes[answer]
