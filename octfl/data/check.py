"""`octfl data check`: what a data folder holds, and what is wrong with it."""

from collections import defaultdict
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from octfl.data.cache import Cache, user_cache
from octfl.data.inventory import take_inventory
from octfl.data.records import Inventory, patient_numbers
from octfl.text import some


@dataclass(frozen=True)
class DataReport:
    """The result of `check_data`. `skipped` has a `file` and a `reason` for each file that gave no scan."""

    samples: int
    patients: int
    classes: dict[str, int]
    skipped: list[dict[str, str]]
    problems: list[str]
    notes: list[str]


def _duplicate_problems(inventory: Inventory) -> list[str]:
    by_pixels = defaultdict(list)
    for scan in inventory.scans:
        by_pixels[scan.pixel_hash].append(scan)
    copies = [scans for scans in by_pixels.values() if len(scans) > 1]
    disputed = [scans for scans in copies if len({scan.label for scan in scans} - {None}) > 1]
    return [
        f"{len(sets)} scans {what}: {some([' = '.join(s.file for s in scans[:3]) for scans in sets], 3)}. {remedy}"
        for sets, what, remedy in (
            (copies, "occur more than once, pixel for pixel", "Splits keep the copies together."),
            (disputed, "have copies with different labels", "Decide which label is right."),
        )
        if sets
    ]


def report_on(inventory: Inventory) -> DataReport:
    """Summarise an inventory."""
    problems = inventory.problems + _duplicate_problems(inventory)
    if refused := [item.file for item in inventory.left_out if item.refused]:
        problems.insert(0, f"{len(refused)} files should be scans but were refused: {some(refused)}.")
    return DataReport(
        samples=len(inventory.scans),
        patients=int(patient_numbers(inventory.scans).max()) + 1,
        classes=inventory.class_counts(),
        skipped=[{"file": item.file, "reason": item.reason} for item in inventory.left_out],
        problems=problems,
        notes=inventory.notes,
    )


def check_data(data: str | PathLike[str], *, labels: str | PathLike[str] | None = None) -> DataReport:
    """Read a data folder as a run would, and report what it holds.

    Args:
        data: One folder per class, or any tree with a label table.
        labels: The label table, if it is not `labels.csv` in the folder.

    Raises:
        InputError: The folder holds no scan, or the table cannot be understood.
    """
    return report_on(take_inventory(Path(data), Cache(user_cache()), table=Path(labels) if labels else None))
