"""A model's predictions for scans and volumes. Exported models carry this module, so it must not need PyTorch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TextIO

import numpy as np

from octfl.data.records import Inventory, Scan, slice_order
from octfl.models.volume_rule import VolumeRule, most_suspicious, volume_probabilities
from octfl.storage.files import write_csv

_TELLING_SCANS = 3


@dataclass(frozen=True)
class Details:
    """Whose scan or volume a prediction is for, and the reasons to doubt it.

    Attributes:
        unsure: The likeliest class is not likely enough.
        unfamiliar: The scan, or most of the volume, is unlike the training scans.
        slice: For a volume, its most suspicious scan: the one most like its label or, if that is known to be the
            healthy class, least like it. In a volume of one file it is the frame, and else the place across the eye.
    """

    patient: str | None
    eye: str | None
    unsure: bool
    unfamiliar: bool
    slice: int | None


class Doubts(NamedTuple):
    """The top probability below which an answer is unsure, and a mask, (N,), of the unfamiliar scans."""

    unsure_below: float
    unfamiliar: np.ndarray


@dataclass(frozen=True)
class Prediction:
    """The prediction for one scan, or one volume.

    Attributes:
        file: The path from the data folder, with forward slashes. For a volume, its file or folder.
        frame: From 1. None for a volume.
        label: The likeliest class.
        probabilities: By class, in the model's order.
        details: Only if they were asked for.
    """

    file: str
    frame: int | None
    label: str
    probabilities: dict[str, float]
    details: Details | None = None


@dataclass(frozen=True)
class Predictions:
    """A model's predictions. `rows` are in path order; `left_out` gives the reason for each file that has none."""

    classes: list[str]
    rows: list[Prediction]
    left_out: dict[str, str]

    def write_csv(self, out: TextIO) -> None:
        """Write `file,frame,label`, then one probability for each class, then any details."""
        added = ["patient", "eye", "unsure", "unfamiliar"] * any(row.details for row in self.rows)
        added += ["slice"] * any(row.details.slice for row in self.rows if row.details)
        rows = (
            (
                *(row.file, row.frame, row.label),
                *(f"{p:.6f}" for p in row.probabilities.values()),
                *(int(value) if isinstance(value := getattr(row.details, key), bool) else value for key in added),
            )
            for row in self.rows
        )
        write_csv(out, [("file", "frame", "label", *self.classes, *added), *rows])


def _slice_number(scans: list[Scan], chosen: int) -> int:
    one_file = len({scan.file for scan in scans}) == 1
    return scans[chosen].frame if one_file else slice_order(scans).index(chosen) + 1


def _predictions(
    inventory: Inventory,
    classes: Sequence[str],
    probabilities: np.ndarray,
    groups: Iterable[tuple[str, int | None, list[int], np.ndarray]],
    doubts: Doubts | None,
    healthy: int | None = None,
) -> Predictions:
    """`groups` has each row's file, frame, scan numbers and probabilities."""
    rows = []
    for file, frame, numbers, values in groups:
        top, scan, details = int(values.argmax()), inventory.scans[numbers[0]], None
        if doubts:
            own, chosen = [inventory.scans[i] for i in numbers], most_suspicious(probabilities[numbers], top, healthy)
            details = Details(
                patient=scan.patient,
                eye=scan.eye,
                unsure=bool(values[top] < doubts.unsure_below),
                unfamiliar=bool(doubts.unfamiliar[numbers].mean() > 0.5),
                slice=_slice_number(own, chosen) if frame is None else None,
            )
        rows.append(Prediction(file, frame, classes[top], dict(zip(classes, values.tolist(), strict=True)), details))
    return Predictions(list(classes), rows, {item.file: item.reason for item in inventory.left_out})


def by_scan(
    inventory: Inventory, classes: Sequence[str], probabilities: np.ndarray, doubts: Doubts | None = None
) -> Predictions:
    """Give each scan a row, from its row of `probabilities`, (N, C)."""
    found = [(scan.file, scan.frame, [i], probabilities[i]) for i, scan in enumerate(inventory.scans)]
    return _predictions(inventory, classes, probabilities, found, doubts)


def by_volume(
    inventory: Inventory,
    classes: Sequence[str],
    probabilities: np.ndarray,
    healthy: str | None,
    doubts: Doubts | None = None,
    rule: VolumeRule | None = None,
) -> Predictions:
    """Give each volume a row, by the model's `rule` or else the mean. A scan in no volume keeps its own row.

    If `healthy` is named, the row is the mean of the few scans least likely to be that class, whatever the rule.
    """
    normal = classes.index(healthy) if healthy is not None else rule.healthy if rule else None
    members: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for number, scan in enumerate(inventory.scans):
        members[(scan.volume, None) if scan.volume else (scan.file, scan.frame)].append(number)
    found = []
    for (file, frame), numbers in members.items():
        values = probabilities[numbers]
        if healthy is not None:
            values = values[np.argsort(values[:, normal], kind="stable")[:_TELLING_SCANS]]
        found.append((file, frame, numbers, volume_probabilities(values, rule if healthy is None else None)))
    return _predictions(inventory, classes, probabilities, found, doubts, normal)
