"""A model's predictions for scans and volumes. Exported models carry this module, so it must not need PyTorch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TextIO

import numpy as np

from octfl.common.progress import log
from octfl.common.text import counted, some
from octfl.data.grouping import distinct
from octfl.data.records import Inventory, Scan, slice_order
from octfl.models.referral import Referral
from octfl.models.volume_rule import LeastHealthySlices, VolumeRule, most_suspicious, volume_probabilities
from octfl.storage.files import write_csv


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
        label: The likeliest class. None for a picture that is no upright B-scan, or a volume of only such pictures.
        probabilities: By class, in the model's order. Empty without a `label`.
        details: Only if they were asked for.
        refer: Whether it should be referred, if the model has a threshold for that.
    """

    file: str
    frame: int | None
    label: str | None
    probabilities: dict[str, float]
    details: Details | None = None
    refer: bool | None = None


@dataclass(frozen=True)
class Predictions:
    """A model's predictions. `rows` are in path order; `left_out` gives the reason for each file that has none."""

    classes: list[str]
    rows: list[Prediction]
    left_out: dict[str, str]

    def write_csv(self, out: TextIO) -> None:
        """Write `file,frame,label`, then one probability for each class, then any `refer` and details."""
        refer_column = ["refer"] if any(row.refer is not None for row in self.rows) else []
        details = [row.details for row in self.rows if row.details]
        detail_columns = ["patient", "eye", "unsure", "unfamiliar"] if details else []
        if any(item.slice for item in details):
            detail_columns.append("slice")

        def cells(row: Prediction) -> list[object]:
            probabilities = [f"{p:.6f}" for p in row.probabilities.values()] or [""] * len(self.classes)
            values: list[object] = [row.refer] if refer_column else []
            values += [getattr(row.details, column) for column in detail_columns]
            as_numbers = [int(value) if isinstance(value, bool) else value for value in values]
            return [row.file, row.frame, row.label, *probabilities, *as_numbers]

        write_csv(
            out, [("file", "frame", "label", *self.classes, *refer_column, *detail_columns), *map(cells, self.rows)]
        )


def _slice_number(scans: list[Scan], chosen: int) -> int:
    one_file = len({scan.file for scan in scans}) == 1
    return scans[chosen].frame if one_file else slice_order(scans).index(chosen) + 1


class Row(NamedTuple):
    """What one prediction is for: a volume, which has no `frame`, or a single scan. `scans` are their numbers."""

    file: str
    frame: int | None
    scans: list[int]


def group_scans(scans: Sequence[Scan], *, per_volume: bool) -> list[Row]:
    """Give each scan a row, or with `per_volume` each volume. A scan in no volume keeps its own row."""
    members: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for number, scan in enumerate(scans):
        if per_volume and scan.volume:
            members[scan.volume, None].append(number)
        else:
            members[scan.file, scan.frame].append(number)
    return [Row(file, frame, numbers) for (file, frame), numbers in members.items()]


def _without_class(row: Row, first: Scan, doubts: Doubts | None) -> Prediction:
    details = Details(first.patient, first.eye, unsure=True, unfamiliar=True, slice=None) if doubts else None
    return Prediction(row.file, row.frame, None, {}, details)


def _warn_of_flawed(scans: list[Scan]) -> None:
    files = [scan.file for scan in scans if scan.flawed]
    if files:
        log.warning(
            "No class was given to %s unlike an upright B-scan, in %s. If they are sound, set 'classify_flawed: "
            "true' in the reading options.",
            counted(len(files), "picture"),
            some(distinct(files)),
        )


def _predictions(
    inventory: Inventory,
    classes: Sequence[str],
    probabilities: np.ndarray,
    rows: list[Row],
    doubts: Doubts | None,
    rule: VolumeRule | LeastHealthySlices | None,
    referral: Referral | None,
) -> Predictions:
    _warn_of_flawed(inventory.scans)
    predictions = []
    for row in rows:
        scans = [inventory.scans[i] for i in row.scans]
        sound = [i for i in row.scans if not inventory.scans[i].flawed]
        if not sound:
            predictions.append(_without_class(row, scans[0], doubts))
            continue
        combined = volume_probabilities(probabilities[sound], rule)
        top = int(combined.argmax())
        details = None
        if doubts:
            suspicious = sound[most_suspicious(probabilities[sound], top, rule.healthy if rule else None)]
            details = Details(
                patient=scans[0].patient,
                eye=scans[0].eye,
                unsure=bool(combined[top] < doubts.unsure_below),
                unfamiliar=bool(doubts.unfamiliar[sound].mean() > 0.5),
                slice=_slice_number(scans, row.scans.index(suspicious)) if row.frame is None else None,
            )
        by_class = dict(zip(classes, combined.tolist(), strict=True))
        refer = bool(referral.refers(combined, classes)) if referral else None
        predictions.append(Prediction(row.file, row.frame, classes[top], by_class, details, refer))
    return Predictions(list(classes), predictions, {item.file: item.reason for item in inventory.left_out})


def by_scan(
    inventory: Inventory,
    classes: Sequence[str],
    probabilities: np.ndarray,
    doubts: Doubts | None = None,
    referral: Referral | None = None,
) -> Predictions:
    """Give each scan a row, from its row of `probabilities`, (N, C)."""
    rows = group_scans(inventory.scans, per_volume=False)
    return _predictions(inventory, classes, probabilities, rows, doubts, None, referral)


def by_volume(
    inventory: Inventory,
    classes: Sequence[str],
    probabilities: np.ndarray,
    rule: VolumeRule | LeastHealthySlices | None,
    doubts: Doubts | None = None,
    referral: Referral | None = None,
) -> Predictions:
    """Give each volume a row, by the `rule` or else the mean of its scans."""
    rows = group_scans(inventory.scans, per_volume=True)
    return _predictions(inventory, classes, probabilities, rows, doubts, rule, referral)
