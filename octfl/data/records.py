"""The records of a folder of scans: each scan, each file left out, and the inventory of both."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from octfl.data.readers.findings import FileKind, Flaw
from octfl.data.readers.frame import Crop

SIDE = 256
"""The side of the square in which the retina is found and cropped."""
_USUAL_DEPTH = 1.92  # millimetres, of a Spectralis scan
_DEPTH_TOLERANCE = 0.05  # so that a scan of about that depth is cropped alike as DICOM and as a picture


class ImageKey(NamedTuple):
    """What identifies a scan's prepared image, and its features, in the cache. `rows` is `Preparation.rows`."""

    pixel_hash: str
    rows: int = SIDE


@dataclass(frozen=True)
class Preparation:
    """The settings that turn a decoded scan into the network's input."""

    mode: Literal["retina", "retina-mm", "paper", "band"]
    size: int

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns. `band` flattens as `retina-mm` does, but keeps the crop's proportions."""
        rows = self.size // 2 if self.mode == "band" else self.size
        return rows, self.size

    def rows(self, depth: float | None) -> int:
        """Return the rows to which a scan `depth` millimetres deep is scaled before the crop."""
        if not depth or self.mode not in ("retina-mm", "band"):
            return SIDE
        ratio = depth / _USUAL_DEPTH
        return SIDE if abs(ratio - 1) < _DEPTH_TOLERANCE else round(SIDE * ratio)

    def key(self, pixel_hash: str, depth: float | None) -> ImageKey:
        """Return the cache key of a scan's prepared image and features."""
        return ImageKey(pixel_hash, self.rows(depth))


BAND = Preparation("band", 224)
"""The input of the label check's trunk."""


class Person(NamedTuple):
    """What tells apart two people who have one patient id."""

    birth_digest: str | None
    sex: str | None
    surname_digest: str | None


@dataclass(slots=True)
class Scan:
    """One B-scan. `file` is relative to the data folder, with forward slashes; frames count from 1."""

    file: str
    frame: int
    pixel_hash: str
    uid: str | None = None
    patient: str | None = None
    label: str | None = None
    row: int | None = None
    """The label table's row that gave the label."""
    volume: str | None = None
    """The name of the scan's volume: its file or folder, with a series if the file holds several.

    None for a picture that stands alone.
    """
    eye: str | None = None
    """The eye, `R` or `L`, if known."""
    inherited: str | None = None
    """What the label was given to, if not to this scan: `volume`, `folder`, `eye` or `patient`."""
    subset: str | None = None
    """The subset, `train`, `val` or `test`, if the data came already split."""
    series: str | None = None
    """What the scanner says of the scan's series: its description, anatomy and pixel spacing."""
    listed: tuple[str, int] | None = None
    """The XML file that lists this picture, and its position there, from 1."""
    crop: Crop | None = None
    visit: str | None = None
    """The date of the visit, as `2024-03-11`, if known."""
    position: float | None = None
    """Where the slice lies across its volume, if the file says. It only orders the slices of one volume."""
    depth: float | None = None
    """The height of the scan in millimetres, if the file says."""
    person: Person | None = None
    device: str | None = None
    """The scanner's maker and model, if the file says."""
    ungradable: bool = False
    """Whether the scan has no label because its grader could not give one. No method learns from it."""
    subgroups: dict[str, str] | None = None
    """Its value in each column that the reading option `subgroups` allows, by the folded name."""
    other_ids: tuple[str, ...] = ()
    """Ids under which a withdrawal also means this patient, such as `patient` without its issuer."""
    flawed: bool = False
    """Whether the picture is blank, dim, or otherwise unlike an upright B-scan. Prediction gives it no class."""

    @property
    def folder(self) -> str:
        """The folder of `file`, which is empty at the top of the data folder."""
        return self.file.rpartition("/")[0]


def slice_order(scans: Sequence[Scan]) -> list[int]:
    """Order the scans of one volume across the eye, as indices. Unless all have a position, they stay as they are."""
    positions = [scan.position for scan in scans if scan.position is not None]
    if len(positions) < len(scans):
        return list(range(len(scans)))
    return sorted(range(len(scans)), key=lambda index: positions[index])


@dataclass(frozen=True)
class LeftOut:
    """A file that gave no scan. A refused file should have been one; a skipped file is something else."""

    file: str
    reason: str
    refused: bool = False
    kind: FileKind | None = None


class Finding(NamedTuple):
    """A problem with a data folder: a text that ends with its remedy, and the reading options likeliest to solve it."""

    text: str
    options: dict[str, Any]


@dataclass
class Inventory:
    """A record of every file of a data folder. Scans are in path order, or that of the XML that lists them."""

    folder: Path
    table: Path | None = None
    scans: list[Scan] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    excluded: list[Scan] = field(default_factory=list)
    """The scans that were read, and left out for their label."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    crop: Crop | None = None
    frames: dict[str, int] = field(default_factory=dict)
    """How many frames each loaded file holds, those of skipped series included."""
    described_by: list[str] = field(default_factory=list)
    """The files that were used but hold no scan: the table, the reading options and XML lists."""
    unused_rows: dict[int, str] = field(default_factory=dict)
    """The reason why a row of the table labels no scan, by row number."""
    flaws: dict[str, list[Flaw]] = field(default_factory=dict)
    """The flaws of each loaded file that has any."""
    unsettled: list[str] = field(default_factory=list)
    """The doubts that keep some of the table's labels from being used."""
    scans_of_rows: dict[tuple[int, str | None], list[list[Scan]]] = field(default_factory=dict)
    """The groups of scans that each row covers, by its number and `Row.side`. Repeated rows share the groups."""
    options: dict[str, Any] = field(default_factory=dict)
    """The reading options in force, as JSON, without those at their defaults."""

    @property
    def problems(self) -> list[str]:
        """The text of each finding."""
        return [finding.text for finding in self.findings]

    def add_problem(self, text: str, **options: Any) -> None:
        """Add a finding, with the reading options that are likeliest to solve it."""
        self.findings.append(Finding(text, options))

    def class_counts(self) -> dict[str, int]:
        """Count the scans of each class, by name."""
        counts = Counter(scan.label for scan in self.scans if scan.label is not None)
        return dict(sorted(counts.items()))


def numbered(keys: Sequence[object]) -> np.ndarray:
    """Number the distinct keys in order of first appearance, shape (N,)."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)


def volume_key(scan: Scan) -> Hashable:
    """Identify the scan's volume. A picture that stands alone is a volume of its own."""
    return (scan.volume,) if scan.volume else (scan.file, scan.frame)


def patient_numbers(scans: list[Scan]) -> np.ndarray:
    """Number each scan's patient, shape (N,). A volume or picture without a patient stands alone."""
    return numbered([scan.patient or volume_key(scan) for scan in scans])
