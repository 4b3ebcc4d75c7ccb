"""The options that every reader takes, the frames that it returns, and the limits that all readers share."""

import hashlib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from octfl.data.readers.findings import Flaw, Refused

MAX_PIXELS = 32_000_000
MAX_FRAMES = 4096
MAX_PIXELS_PER_BYTE = 200  # speckle keeps a real scan from packing nearly as tightly
_PIXEL_MILLIMETRES = 0.0002, 0.2


def matches(text: str, pattern: str) -> bool:
    """Tell whether `text` fits a pattern with the wildcards `*` and `?`, in any letter case."""
    glob = pattern.replace("\\", "/").replace("[", "[[]")
    return fnmatchcase(text.casefold(), glob.casefold())


@dataclass(frozen=True)
class Crop:
    """The pixels to cut from each side of the pictures whose paths fit `files`."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0
    files: str = "*"

    def __post_init__(self) -> None:
        if min(self.left, self.top, self.right, self.bottom) < 0:
            raise ValueError("give the pixels to cut from each side, none below 0")

    def of(self, file: str) -> "Crop | None":
        """Return this crop if it applies to `file`, and else None."""
        return self if matches(file, self.files) else None

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        if self.top + self.bottom >= height or self.left + self.right >= width:
            raise Refused(f"the crop leaves nothing of its {width} x {height} pixels; correct 'crop' or its 'files'")
        return pixels[self.top : height - self.bottom, self.left : width - self.right]


class DecodeOptions(NamedTuple):
    """The options for decoding one file.

    Attributes:
        burned_in: Whether to load DICOM that declares burned-in text.
        secondary_captures: Whether to load DICOM secondary captures.
        first: The number of the first frame to decode, from 1.
    """

    crop: Crop | None = None
    burned_in: bool = False
    secondary_captures: bool = False
    first: int = 1


class Metadata(NamedTuple):
    """A frame's metadata, as its file gives it. `records.Scan` explains the fields that it shares."""

    uid: str | None = None
    patient: str | None = None
    eye: str | None = None
    series: str | None = None
    series_id: str | None = None
    """The id that tells the series within a file apart, and joins a series that is spread over files."""
    label: str | None = None
    subset: str | None = None
    unrelated_frames: bool = False
    """True if the frames of the file are separate pictures, and no volume."""
    visit: str | None = None
    birth_digest: str | None = None
    """The `short_digest` of the date of birth."""
    sex: str | None = None
    surname_digest: str | None = None
    """The `short_digest` of the surname."""
    circle: bool = False
    """True if the file says that the frame is a circle scan."""
    line: list[list[float]] | None = None
    """A point of the frame on the retina, and the direction in which the frame runs from there."""
    number: int | None = None
    """The number that the scanner gave the frame in its stack or series."""
    depth: float | None = None
    """The height of the frame in millimetres."""
    device: str | None = None
    """The scanner's maker and model."""
    spacing: list[float] | None = None
    """The height and the width of a pixel in millimetres."""
    en_face: bool = False
    """True if the file says that the frame lies across the beam, and so is no B-scan."""
    concatenation: str | None = None
    """The UID that joins the files over which one DICOM volume is spread."""
    issuer: str | None = None
    """The authority that gave out the patient's id."""
    frames_before: int | None = None
    """How many frames the earlier files of its concatenation hold."""
    parts: int | None = None
    """How many files its concatenation has."""


def plausible_spacing(height: float, width: float) -> list[float] | None:
    """Return a pixel's size in millimetres, unless no OCT scanner has such pixels, which makes it a placeholder."""
    low, high = _PIXEL_MILLIMETRES
    return [height, width] if low <= height <= high and low <= width <= high else None


@dataclass(frozen=True)
class Frame:
    """One decoded B-scan: unsigned grey values from 0 to `white`, depth down the rows, tissue bright."""

    pixels: np.ndarray
    white: int
    metadata: Metadata = field(default_factory=Metadata)
    flaw: Flaw | None = None
    hashed_pixels: np.ndarray | None = None
    """The values that the pixel hash covers, if they are not `pixels`. Logs hold hashes of older readings."""
    stretched: bool = False
    """Whether the stored values kept to a sliver of their range, which `pixels` now fill."""

    def pixel_hash(self) -> str:
        """Compute the SHA-256 of `HEIGHTxWIDTH/WHITE` and the values. Audit logs store it, so it must never change."""
        height, width = self.pixels.shape
        digest = hashlib.sha256(f"{height}x{width}/{self.white}".encode())
        values = self.pixels if self.hashed_pixels is None else self.hashed_pixels
        digest.update(np.ascontiguousarray(values, dtype="u1" if self.white < 256 else "<u2").data)
        return digest.hexdigest()

    def scaled(self) -> np.ndarray:
        """Return the pixels as float32 from 0 to 1, shape (H, W)."""
        return np.divide(self.pixels, self.white, dtype=np.float32)


def check_expansion(pixels: int, file_bytes: int) -> None:
    """Refuse a file whose frames together have far more pixels than scans could pack into it."""
    most = 2 * MAX_PIXELS + MAX_PIXELS_PER_BYTE * file_bytes
    if pixels > most:
        raise Refused(f"its frames are past the limit of {most:,} pixels for a file of its size; export it again")


def check_size(height: int, width: int, frames: int) -> None:
    """Refuse, before any pixel is decoded, a file too large to be a B-scan or a volume."""
    if min(height, width, frames) < 1:
        raise Refused("it declares no pixels; export it again")
    if height * width > MAX_PIXELS:
        raise Refused(f"its {width} x {height} pixels are past the limit of {MAX_PIXELS:,} a frame; export it again")
    if frames > MAX_FRAMES:
        raise Refused(f"its frames are past the limit of {MAX_FRAMES:,} a file; export one file for each volume")
