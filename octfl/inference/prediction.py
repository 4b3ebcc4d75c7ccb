"""`octfl predict`: a trained model's answer for each scan or volume."""

import re
from collections import Counter
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from octfl.common.errors import InputError
from octfl.common.progress import in_batches, log
from octfl.common.text import suggest
from octfl.data.cases import case_numbers, members
from octfl.data.inventory.folder import has_table
from octfl.data.options import given_reading, reading_for
from octfl.data.records import Scan
from octfl.federation.settings import DEVICE
from octfl.inference.heatmaps import write_heatmaps
from octfl.inference.results import Doubts, Predictions, by_scan, by_volume
from octfl.inference.scans import PreparedScans
from octfl.models.saved import SavedModel, load_model
from octfl.models.volume_rule import LeastHealthySlices, VolumeRule
from octfl.storage.files import require_new, require_outside
from octfl.training.device import Compute, choose_compute
from octfl.training.loop import apply


def open_model(
    model: str | PathLike[str], device: str, *, per_volume: bool, healthy: str | None
) -> tuple[SavedModel, Compute]:
    """Load the model, and check the options that `predict` and `evaluate` share."""
    if not re.fullmatch(DEVICE, device):
        raise InputError(f"There is no device '{device}'. Use auto, cpu or cuda:N.")
    if healthy is not None and not per_volume:
        raise InputError("--healthy says how to combine a volume's scans. Pass --per-volume too, or leave it out.")
    saved = load_model(Path(model))
    compute = choose_compute(device)
    if healthy is not None and healthy not in saved.classes:
        raise InputError(f"--healthy is '{healthy}', which the model does not know. {suggest(healthy, saved.classes)}")
    return saved, compute


def volume_rule(saved: SavedModel, healthy: str | None) -> VolumeRule | LeastHealthySlices | None:
    """The rule that the option `healthy` asks for, or else the one that the model was trained with, if any."""
    if healthy is not None:
        return LeastHealthySlices(saved.classes.index(healthy))
    return saved.volume_rule


def cases_as_volumes(scans: list[Scan]) -> None:
    """Make a volume of the loose pictures that got their label together, as in training.

    It has its folder's name or, if that folder is the top one or holds other such pictures, its first picture's.
    """
    loose_pictures = ([scans[i] for i in rows if not scans[i].volume] for rows in members(case_numbers(scans)))
    cases = [pictures for pictures in loose_pictures if pictures]
    folders = [case[0].file.rpartition("/")[0] for case in cases]
    uses = Counter(folders)
    for case, folder in zip(cases, folders, strict=True):
        for scan in case:
            scan.volume = folder if folder and uses[folder] == 1 else case[0].file


def read_scans(data: Path, saved: SavedModel, reading: str | PathLike[str] | None, option: str | None) -> PreparedScans:
    """Read the scans, with their label table if a command-line `option` needs it and it can be read."""
    if not (option and (has_table(data) or reading_for(data, given_reading(reading)).labels)):
        return PreparedScans(data, saved.preparation, reading)
    try:
        return PreparedScans(data, saved.preparation, reading, labelled=True)
    except InputError as error:
        scans = PreparedScans(data, saved.preparation, reading)  # it fails too, unless the table was the cause
        log.warning("%s goes without the label table. %s", option, error)
        return scans


def classify(saved: SavedModel, scans: PreparedScans, compute: Compute) -> tuple[np.ndarray, Doubts]:
    """Each scan's probabilities, (N, C), in float32 throughout, and the reasons to doubt them."""
    network = compute.place(saved.network)
    head = network.head
    parts = in_batches(range(len(scans)), 256, "Classifying scans")

    def answers(images: torch.Tensor) -> torch.Tensor:
        features, logits = network.outputs(images)
        return torch.column_stack([logits.softmax(dim=1), head.unfamiliar(features)])

    found = np.concatenate([apply(answers, scans.images.select(np.array(part)), compute) for part in parts])
    if head.warning:
        log.warning(head.warning)
    return found[:, :-1], Doubts(head.unsure_threshold(), found[:, -1] > 0)


def predict(
    model: str | PathLike[str],
    data: str | PathLike[str],
    *,
    per_volume: bool = False,
    healthy: str | None = None,
    device: str = "auto",
    reading: str | PathLike[str] | None = None,
    details: bool = False,
    heatmaps: str | PathLike[str] | None = None,
) -> Predictions:
    """Classify scans, prepared exactly as they were for training. Unreadable files are named, and the rest go on.

    Args:
        model: A run's folder, or a model folder.
        data: One file, or any tree of them. It needs no labels, and is only read.
        per_volume: Give one row for each volume instead of one for each scan: by the rule that the model was trained
            with, or else the mean of its scans.
        healthy: With `per_volume`, the class that means no disease. A volume's row is then the mean of its three
            least healthy scans, whatever the model's rule.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        reading: A YAML file of reading options, such as a crop, or a hospital's `site.yaml`.
        details: Give each row `details`: `patient`, `eye`, `unsure`, `unfamiliar`, and for a volume `slice`.
        heatmaps: A new folder, which gets each scan as a PNG, tinted where the model finds its evidence.

    Returns:
        `classes`; `rows`, each with `file`, `frame`, `label`, `probabilities` and, if the model was trained with
        `referable`, `refer`; `left_out`, the reason for each file without a row; and `write_csv(stream)`. A picture
        that is no upright B-scan has the `label` None.

    Raises:
        InputError: There is no usable model, or no readable scan.
    """
    if heatmaps is not None:
        require_new(Path(heatmaps), "Choose another folder for --heatmaps")
        require_outside(Path(heatmaps), Path(data))
    saved, compute = open_model(model, device, per_volume=per_volume, healthy=healthy)
    if details and not saved.network.head.has_thresholds:
        log.warning(
            "Only a model of concord-fast stores thresholds for --details. With this one, 'unsure' marks a top "
            "probability under %s, and 'unfamiliar' is always 0.",
            saved.network.head.unsure_threshold(),
        )
    rule = volume_rule(saved, healthy) if per_volume else None
    needs_table = None
    if details:
        needs_table = "--details"
    elif per_volume:
        needs_table = "--per-volume"
    scans = read_scans(Path(data), saved, reading, needs_table)
    if per_volume:
        cases_as_volumes(scans.inventory.scans)
    found, doubts = classify(saved, scans, compute)
    if heatmaps is not None:
        write_heatmaps(saved, scans, compute, Path(heatmaps))
    if not per_volume:
        return by_scan(scans.inventory, saved.classes, found, doubts if details else None, saved.referral)
    if not any(scan.volume for scan in scans.inventory.scans):
        log.warning(
            "%s holds no volume, so each scan has a row of its own. If its folders are volumes, say so with "
            "'path_pattern' in the reading options.",
            data,
        )
    return by_volume(scans.inventory, saved.classes, found, rule, doubts if details else None, saved.referral)
