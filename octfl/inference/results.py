"""A model's predictions for scans and volumes. Exported models carry this module, so it must not need PyTorch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

import numpy as np

from octfl.data.records import Inventory
from octfl.files import write_csv

_TELLING_SCANS = 3


@dataclass(frozen=True)
class Prediction:
    """The prediction for one scan, or one volume.

    Attributes:
        file: The path from the data folder, with forward slashes. For a volume, its file or folder.
        frame: From 1. None for a volume.
        label: The likeliest class.
        probabilities: By class, in the model's order.
    """

    file: str
    frame: int | None
    label: str
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Predictions:
    """A model's predictions. `rows` are in path order; `left_out` gives the reason for each file that has none."""

    classes: list[str]
    rows: list[Prediction]
    left_out: dict[str, str]

    def write_csv(self, out: TextIO) -> None:
        """Write `file,frame,label`, and then one probability for each class."""
        rows = ((r.file, r.frame, r.label, *(f"{p:.6f}" for p in r.probabilities.values())) for r in self.rows)
        write_csv(out, [("file", "frame", "label", *self.classes), *rows])


def _predictions(
    inventory: Inventory, classes: Sequence[str], found: Sequence[tuple[str, int | None, np.ndarray]]
) -> Predictions:
    rows = [
        Prediction(file, frame, classes[int(values.argmax())], dict(zip(classes, values.tolist(), strict=True)))
        for file, frame, values in found
    ]
    return Predictions(list(classes), rows, {item.file: item.reason for item in inventory.left_out})


def by_scan(inventory: Inventory, classes: Sequence[str], probabilities: np.ndarray) -> Predictions:
    """Give each scan a row, from its row of `probabilities`, (N, C)."""
    found = [(scan.file, scan.frame, values) for scan, values in zip(inventory.scans, probabilities, strict=True)]
    return _predictions(inventory, classes, found)


def by_volume(
    inventory: Inventory, classes: Sequence[str], probabilities: np.ndarray, healthy: str | None
) -> Predictions:
    """Give each volume a row: the mean of its scans, or of the few least likely to be `healthy` if that is named.

    A scan that belongs to no volume keeps its own row.
    """
    members: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for number, scan in enumerate(inventory.scans):
        members[(scan.volume, None) if scan.volume else (scan.file, scan.frame)].append(number)
    found = []
    for (file, frame), numbers in members.items():
        values = probabilities[numbers]
        if healthy is not None:
            values = values[np.argsort(values[:, classes.index(healthy)], kind="stable")[:_TELLING_SCANS]]
        found.append((file, frame, values.mean(axis=0)))
    return _predictions(inventory, classes, found)
