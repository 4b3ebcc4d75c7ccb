"""`octfl drift`: whether a hospital's new scans differ from its earlier ones, as a model sees them."""

from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from octfl.common.errors import InputError
from octfl.common.progress import in_batches
from octfl.common.seeds import stream
from octfl.common.text import counted
from octfl.data.cases import patient_groups
from octfl.evaluation.shift import SIGNIFICANCE, can_be_tested, feature_shift, share_shift
from octfl.inference.prediction import open_model, read_scans
from octfl.models.frozen import FrozenClassifier
from octfl.models.saved import SavedModel
from octfl.models.trunks import pool_all
from octfl.training.device import Compute
from octfl.training.loop import apply

_MOST_SCANS = 2000
"""Of each folder. More would take longer and find no shift that is large enough for an alarm."""


@dataclass(frozen=True)
class Sample:
    """A model's features, (N, D), and probabilities, (N, C), for some scans, and their patients, (N,)."""

    features: np.ndarray
    probabilities: np.ndarray
    patients: np.ndarray

    @property
    def patient_count(self) -> int:
        """The number of patients."""
        return len(np.unique(self.patients))


def _sample(saved: SavedModel, folder: Path, reading: str | PathLike[str] | None, compute: Compute) -> Sample:
    """Pass a folder's scans through the model. The features are of all its stages, as early ones show the scanner."""
    scans = read_scans(folder, saved, reading, "drift")
    chosen = np.sort(stream("drift", "sample").permutation(len(scans))[:_MOST_SCANS])
    network = compute.place(saved.network)

    def outputs(images: torch.Tensor) -> torch.Tensor:
        maps = network.maps(images)
        if isinstance(network, FrozenClassifier):
            features = pool_all(maps)
        else:
            features = torch.cat([stage.mean(dim=(2, 3)) for stage in maps], dim=1)
        return torch.cat([network.head(network.read(maps)).softmax(dim=1), features], dim=1)

    parts = in_batches(chosen.tolist(), 256, f"Classifying {folder.name}")
    found = np.concatenate([apply(outputs, scans.images.select(np.array(part)), compute) for part in parts])
    if not np.isfinite(found).all():
        raise InputError(f"{saved.folder} gives numbers that are not finite. Train the model again.")
    probabilities, features = np.hsplit(found, [len(saved.classes)])
    return Sample(features, probabilities, patient_groups(scans.inventory.scans)[chosen])


def compare(earlier: Sample, new: Sample, classes: list[str], unsure_below: float) -> dict[str, Any]:
    """Test two samples for a shift. Returns what `drift` does."""
    numbers = np.concatenate([earlier.patients, new.patients + earlier.patients.max() + 1])
    patients = np.unique(numbers, return_inverse=True)[1]
    is_new = np.arange(len(patients)) >= len(earlier.patients)
    probabilities = np.concatenate([earlier.probabilities, new.probabilities])
    predicted = probabilities.argmax(axis=1)
    unsure = probabilities.max(axis=1) < unsure_below
    tests = {
        "features": feature_shift(np.concatenate([earlier.features, new.features]), patients, is_new),
        "classes": share_shift(predicted, patients, is_new),
        "unsure": share_shift(unsure.astype(int), patients, is_new),
    }
    if tests["features"].p_value > SIGNIFICANCE and unsure[is_new].mean() > unsure[~is_new].mean():
        tests["unsure"] = replace(tests["unsure"], shifted=False)  # a model is surer of scans that it was trained on

    def describe(sample: Sample, side: np.ndarray) -> dict[str, Any]:
        shares = np.bincount(predicted[side], minlength=len(classes)) / side.sum()
        return {
            "scans": len(sample.patients),
            "patients": sample.patient_count,
            "classes": dict(zip(classes, shares.tolist(), strict=True)),
            "unsure": float(unsure[side].mean()),
        }

    return {
        "shifted": any(test.shifted for test in tests.values()),
        "score": tests["features"].score,
        "tests": {name: asdict(test) for name, test in tests.items()},
        "reference": describe(earlier, ~is_new),
        "data": describe(new, is_new),
    }


def drift(
    model: str | PathLike[str],
    reference: str | PathLike[str],
    data: str | PathLike[str],
    *,
    device: str = "auto",
    reading: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Test whether new scans differ from earlier ones, in features, predicted classes and the share that is unsure.

    Args:
        model: A run's folder, or a model folder.
        reference: A folder of earlier scans. Neither folder needs labels, and up to 2,000 scans of each are used.
        data: A folder of new scans.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        reading: A YAML file of reading options, such as a crop, or a hospital's `site.yaml`. It applies to both.

    Returns:
        What `octfl drift --json` prints: `shifted`; `score`, the squared shift of the features' standardised mean;
        `tests`, with the `score`, `p_value` and `shifted` of each; and the counts and shares of `reference` and `data`.

    Raises:
        InputError: There is no usable model, or a folder has no readable scan, or there are too few patients.
    """
    saved, compute = open_model(model, device, per_volume=False, healthy=None)
    if not Path(data).exists():  # before the time that the reference takes
        raise InputError(f"{data} does not exist. Give a folder of scans.")
    earlier = _sample(saved, Path(reference), reading, compute)
    new = _sample(saved, Path(data), reading, compute)
    if not can_be_tested(earlier.patient_count, new.patient_count):
        raise InputError(
            f"{reference} has {counted(earlier.patient_count, 'patient')} and {data} has {new.patient_count}, which is "
            "too few to tell a shift from chance. Add scans of more patients; 50 in each folder are enough."
        )
    return compare(earlier, new, saved.classes, saved.network.head.unsure_threshold())
