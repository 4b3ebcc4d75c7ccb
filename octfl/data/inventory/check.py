"""`octfl data check`: what a data folder holds, and what is wrong with it."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

from octfl.common.errors import InputError
from octfl.common.text import counted, some
from octfl.data.cache.store import Cache, user_cache
from octfl.data.grouping import group_by
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import given_reading
from octfl.data.records import Inventory, Preparation, Scan, patient_numbers
from octfl.storage.files import require_outside, write_atomic, write_csv

_COLUMNS: tuple[str, ...] = (
    "file",
    "frame",
    "outcome",
    "label",
    "label_of",
    "row",
    "patient",
    "eye",
    "volume",
    "series",
    "remarks",
)
_COLUMNS += ("visit", "position")
# Each output has its mark near its start, so that a later check may overwrite it.
_LISTING_MARK = "file,frame,outcome,label,label_of,"
_PREVIEW_MARK = "octfl data check --preview"


@dataclass(frozen=True)
class DataReport:
    """The result of `check_data`.

    Attributes:
        samples: The number of B-scans.
        patients: A volume or picture without a patient counts as one.
        classes: The number of scans of each class.
        skipped: A `file` and a `reason` for each file that was skipped or refused.
        problems: Each ends with its remedy.
        notes: How the folder was read.
        files: How many were `loaded`, `skipped` and `refused`, and how many are `describing` the scans.
        class_patients: The number of patients in each class.
        series: The number of scans with each series description.
        refused: Those files of `skipped` that should have been scans.
    """

    samples: int
    patients: int
    classes: dict[str, int]
    skipped: list[dict[str, str]]
    problems: list[str]
    notes: list[str]
    files: dict[str, int]
    class_patients: dict[str, int]
    series: dict[str, int]
    refused: list[str]


def _name(scan: Scan, inventory: Inventory) -> str:
    return scan.file if inventory.frames[scan.file] == 1 else f"{scan.file} frame {scan.frame}"


def _copies(inventory: Inventory) -> list[list[Scan]]:
    """List each set of scans that have the same pixels."""
    return [scans for scans in group_by(inventory.scans, lambda scan: scan.pixel_hash).values() if len(scans) > 1]


def _spans_split(scans: list[Scan]) -> bool:
    """Tell whether some of the scans are for training, and others for testing or validation."""
    subsets = {scan.subset for scan in scans}
    return "train" in subsets and not subsets.isdisjoint({"test", "val"})


def _leaks(inventory: Inventory) -> Iterator[str]:
    """Yield a problem for each way in which copies or patients would inflate a score."""
    copies = _copies(inventory)
    disputed = [scans for scans in copies if len({scan.label for scan in scans} - {None}) > 1]
    across_split = [scans for scans in copies if _spans_split(scans)]
    in_both = "in both the training and the test or validation set"
    split_again = "Scores on that split are flattered; make a new one with 'octfl data split'."
    for sets, what, remedy in (
        (copies, "with copies, pixel for pixel", "Splits keep the copies together, and their patients."),
        (disputed, "with copies under different labels", "Decide which label is right."),
        (across_split, in_both, split_again),
    ):
        if sets:
            shown = [" = ".join(_name(scan, inventory) for scan in scans[:3]) for scans in sets]
            yield f"Found {counted(len(sets), 'scan')} {what}: {some(shown, 3)}. {remedy}"

    in_subsets = [scan for scan in inventory.scans if scan.patient and scan.subset]
    patients = [scans for scans in group_by(in_subsets, lambda scan: scan.patient).values() if _spans_split(scans)]
    if patients:
        examples = [next(scan.file for scan in scans if scan.subset != "train") for scans in patients]
        yield f"Found {counted(len(patients), 'patient')} {in_both}, as in {some(examples, 3)}. {split_again}"


def report_on(inventory: Inventory) -> DataReport:
    """Summarise an inventory."""
    scans = inventory.scans
    problems = [*inventory.problems, *_leaks(inventory)]
    refused = [item.file for item in inventory.left_out if item.refused]
    if refused:
        problems.insert(0, f"Refused {counted(len(refused), 'file')} that should hold scans: {some(refused)}.")
    classes = inventory.class_counts()
    patients = patient_numbers(scans)
    labelled_patients = {(scan.label, patient) for scan, patient in zip(scans, patients.tolist(), strict=True)}
    class_patients = Counter(label for label, _ in labelled_patients)
    return DataReport(
        samples=len(scans),
        patients=int(patients.max()) + 1,
        classes=classes,
        skipped=[{"file": item.file, "reason": item.reason} for item in inventory.left_out],
        problems=problems,
        notes=inventory.notes,
        files={
            "loaded": len(inventory.frames),
            "skipped": len(inventory.left_out) - len(refused),
            "refused": len(refused),
            "describing": len(inventory.described_by),
        },
        class_patients={label: class_patients[label] for label in classes},
        series=dict(Counter(scan.series for scan in scans if scan.series).most_common()),
        refused=refused,
    )


def _listing_rows(inventory: Inventory) -> Iterator[dict[str, object]]:
    copies = {scans[0].pixel_hash: scans for scans in _copies(inventory)}
    for scan in inventory.scans:
        remarks = [f"Files like it {flaw.description}. {flaw.remedy}." for flaw in inventory.flaws.get(scan.file, [])]
        other_copy = next((copy for copy in copies.get(scan.pixel_hash, []) if copy is not scan), None)
        if other_copy:
            remarks.append(f"The same pixels as {_name(other_copy, inventory)}.")
        attributes = {name: getattr(scan, name, None) for name in _COLUMNS}
        label_of = scan.label and (scan.inherited or "scan")
        yield attributes | {"outcome": "loaded", "label_of": label_of, "remarks": " ".join(remarks)}
    for item in inventory.left_out:
        yield {"file": item.file, "outcome": "refused" if item.refused else "skipped", "remarks": item.reason}
    for file in inventory.described_by:
        yield {"file": file, "outcome": "describing"}
    for row, reason in sorted(inventory.unused_rows.items()):
        yield {"row": row, "outcome": "unused row", "remarks": reason}


def _listing(inventory: Inventory) -> str:
    """Build a CSV with a row for each scan, each other file, and each row of the table that labels nothing."""
    rows = [[row.get(name) for name in _COLUMNS] for row in _listing_rows(inventory)]
    out = io.StringIO()
    write_csv(out, [_COLUMNS, *rows])
    return out.getvalue()


def _require_writable(out: Path, data: Path, mark: str) -> None:
    """Refuse an output path that holds anything but an earlier output of the same kind."""
    require_outside(out, data)
    if out.exists():
        with out.open("rb") as file:
            if mark.encode() not in file.read(256):
                raise InputError(f"{out} exists, and 'octfl data check' did not write it. Choose another name.")


def check_data(
    data: str | PathLike[str],
    *,
    labels: str | PathLike[str] | None = None,
    reading: str | PathLike[str] | None = None,
    listing: str | PathLike[str] | None = None,
    preview: str | PathLike[str] | None = None,
    prepare: Literal["retina", "retina-mm", "paper"] = "retina",
    image_size: int = 80,
) -> DataReport:
    """Read a data folder as a run would, and report what it holds.

    Args:
        data: One folder per class, or any tree with a label table. Or one file.
        labels: The label table, if it is not `labels.csv` in the folder.
        reading: A YAML file of reading options, or a hospital's `site.yaml`.
        listing: A CSV file to write, with the outcome of every scan and file.
        preview: A PNG file to write, with some scans of each class as the network will see them.
        prepare: The preview's preparation, as in a run's settings.
        image_size: The side of the preview's scans, as in a run's settings.

    Raises:
        InputError: The folder holds no scan, or the table or the options cannot be understood.
    """
    if prepare not in ("retina", "retina-mm", "paper") or not 32 <= image_size <= 1024:
        raise InputError(
            f"Cannot prepare '{prepare}' at {image_size} pixels. Give retina, retina-mm or paper, and 32 to 1024."
        )
    if preview is not None and Path(preview).suffix.lower() != ".png":
        raise InputError(f"The preview is a PNG file, and cannot be named {preview}. End its name with .png.")
    for out, mark in ((listing, _LISTING_MARK), (preview, _PREVIEW_MARK)):
        if out is not None:
            _require_writable(Path(out), Path(data), mark)
    cache = Cache(user_cache())
    inventory = take_inventory(Path(data), cache, reading=given_reading(reading, labels), checking=True)
    if listing is not None:
        write_atomic(Path(listing), _listing(inventory))
    if preview is not None:
        from octfl.data.inventory.preview import draw_preview  # Matplotlib, for its font, is slow to import

        picture = draw_preview(inventory, cache, Preparation(prepare, image_size), mark=_PREVIEW_MARK)
        write_atomic(Path(preview), picture)
    return report_on(inventory)
