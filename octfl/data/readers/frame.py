"""The options that every reader takes, the frames that it returns, and the limits that all readers share."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from octfl.common.text import words

MAX_PIXELS = 32_000_000
MAX_FRAMES = 4096
DAMAGED = "it is damaged or cut off; export it again"
_PLACEHOLDER_IDS = {"", "anon", "anonym", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "-", "?"}
_PLACEHOLDER_IDS |= {"nan", "null", "na", "<na>", "#n/a", "#ref!", "#value!"}
EYE_WORDS = {
    **dict.fromkeys(("r", "od", "re", "rt", "right", "dexter", "rechts", "droit", "derecho", "destro"), "R"),
    **dict.fromkeys(
        ("l", "os", "le", "lt", "left", "og", "oi", "sinister", "links", "gauche", "izquierdo", "sinistro"), "L"
    ),
    **dict.fromkeys(("b", "ou", "both", "bilateral", "beide"), "B"),
}
_WORDS_FOR_EYE = {"eye", "eyes", "oculus", "auge", "oeil", "ojo", "occhio"}


class Skipped(Exception):
    """The file is not a B-scan."""


class Refused(Exception):
    """The file should be a B-scan, but cannot be trusted."""


@contextmanager
def in_frame(number: int) -> Iterator[None]:
    """Name the frame in a refusal. A decoder's own words can quote a patient's details, and are dropped."""
    try:
        yield
    except Refused as error:
        raise Refused(f"at frame {number}, {error}") from None
    except (ValueError, RuntimeError, IndexError, OSError, struct.error) as error:
        raise Refused(f"at frame {number}, {DAMAGED}") from error


def matches(text: str, pattern: str) -> bool:
    """Tell whether `text` fits a pattern with `*` and `?`, in any letter case."""
    return fnmatchcase(text.casefold(), pattern.replace("\\", "/").replace("[", "[[]").casefold())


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
        """Return this crop if it is meant for `file`, and else None."""
        return self if matches(file, self.files) else None

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        if self.top + self.bottom >= height or self.left + self.right >= width:
            raise Refused(f"the crop leaves nothing of its {width} x {height} pixels; correct 'crop' or its 'files'")
        return pixels[self.top : height - self.bottom, self.left : width - self.right]


class DecodeOptions(NamedTuple):
    """The options for decoding one file. Frames before `first` are passed over without being decoded."""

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
    """The id that tells the series within a file apart, and joins those that are spread over files."""
    label: str | None = None
    subset: str | None = None
    alone: bool = False
    """True if the frames of the file are unrelated pictures, and no volume."""
    visit: str | None = None
    born: str | None = None
    """A short digest of the date of birth, which serves only to tell two people apart."""
    sex: str | None = None
    named: str | None = None
    """A short digest of the patient's name, to the same end."""
    circle: bool = False
    """True if the file says that the frame is a circle scan."""
    line: list[list[float]] | None = None
    """A point of the frame on the retina, and the direction in which the frame runs from there."""
    number: int | None = None
    """The number that the scanner gave the frame in its stack or series."""
    depth: float | None = None
    """The height of the frame in millimetres."""


@dataclass(frozen=True)
class Frame:
    """One decoded B-scan: unsigned grey values from 0 to `white`, depth down the rows, tissue bright."""

    pixels: np.ndarray
    white: int
    metadata: Metadata = field(default_factory=Metadata)
    warning: str | None = None
    """A warning that completes the sentence "These files ...". A second sentence gives the remedy."""
    first_decoded: np.ndarray | None = None
    """The values that release 0.1.0 gave, if it decoded the frame wrongly. The hash still covers those."""

    def pixel_hash(self) -> str:
        """Compute the SHA-256 of `HEIGHTxWIDTH/WHITE` and the values. Audit logs store it, so it must never change."""
        height, width = self.pixels.shape
        digest = hashlib.sha256(f"{height}x{width}/{self.white}".encode())
        values = self.pixels if self.first_decoded is None else self.first_decoded
        digest.update(np.ascontiguousarray(values, dtype="u1" if self.white < 256 else "<u2").data)
        return digest.hexdigest()

    def scaled(self) -> np.ndarray:
        """Return the pixels as float32 from 0 to 1, shape (H, W)."""
        return np.divide(self.pixels, self.white, dtype=np.float32)


def check_size(height: int, width: int, frames: int) -> None:
    """Refuse, before any pixel is decoded, a file too large to be a B-scan or a volume."""
    if min(height, width, frames) < 1:
        raise Refused("it declares no pixels; export it again")
    if height * width > MAX_PIXELS:
        raise Refused(f"its {width} x {height} pixels are past the limit of {MAX_PIXELS:,} a frame; export it again")
    if frames > MAX_FRAMES:
        raise Refused(f"its frames are past the limit of {MAX_FRAMES:,} a file; export one file for each volume")


def patient_id(text: object) -> str | None:
    """Return the patient's id, unless it is what anonymisers write for everyone, or programs for no value."""
    tidy = str(text or "").strip()
    return None if tidy.casefold() in _PLACEHOLDER_IDS else tidy


def short_digest(detail: object) -> str | None:
    """Reduce a date of birth or a name to so few bits that it tells people apart, but seldom who they are."""
    return hashlib.sha256(str(detail).encode()).hexdigest()[:3] if detail else None


@lru_cache(maxsize=1024)
def side_of(text: str) -> str | None:
    """Return `R`, `L` or `B` for any usual name of one eye or both, such as `o.d.`, `Right (OD)` or `OD+OS`."""
    sides = {
        EYE_WORDS.get(word)
        for word in words(text.replace(".", "").lower().replace("eye", " eye "))
        if word not in _WORDS_FOR_EYE
    }
    if sides == {"R", "L"} and any(mark in text.lower() for mark in ("+", "&", "/", ",")):
        return "B"
    return sides.pop() if len(sides) == 1 else None


def eye_of(text: object) -> str | None:
    """Return `R` or `L` for any usual name of an eye."""
    return side if text and (side := side_of(str(text))) != "B" else None
