"""What every reader returns, and the limits that all of them share."""

import hashlib
from dataclasses import dataclass

import numpy as np

MAX_PIXELS = 32_000_000
MAX_FRAMES = 4096


class Skipped(Exception):
    """The file is not a B-scan."""


class Refused(Exception):
    """The file should be a B-scan, but cannot be trusted."""


@dataclass(frozen=True)
class Frame:
    """One decoded B-scan: unsigned grey values from 0 to `white`, depth down the rows, tissue bright."""

    pixels: np.ndarray
    white: int
    uid: str | None = None
    patient: str | None = None
    warning: str | None = None

    def pixel_hash(self) -> str:
        """SHA-256 of `HEIGHTxWIDTH/WHITE` and the values. Audit logs store it, so it must never change."""
        height, width = self.pixels.shape
        digest = hashlib.sha256(f"{height}x{width}/{self.white}".encode())
        digest.update(np.ascontiguousarray(self.pixels, dtype="u1" if self.white < 256 else "<u2").data)
        return digest.hexdigest()

    def scaled(self) -> np.ndarray:
        """Shape (H, W), float32 from 0 to 1."""
        return np.divide(self.pixels, self.white, dtype=np.float32)


def check_size(height: int, width: int, frames: int) -> None:
    """Refuse, before any pixel is decoded, a file too large to be a B-scan or a volume."""
    if height * width > MAX_PIXELS or frames > MAX_FRAMES:
        raise Refused(
            f"it declares {frames} frames of {width} x {height} pixels, past the limit of {MAX_FRAMES} "
            f"frames and {MAX_PIXELS:,} pixels a frame; export it again"
        )


def to_grey(rgb: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Reduce (H, W, 3) to one channel, with a warning if the picture holds real colour."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red, None
    coloured = (np.ptp(rgb, axis=-1) > np.iinfo(rgb.dtype).max // 8).mean() > 0.002
    grey = np.rint(rgb @ np.array([0.299, 0.587, 0.114], dtype=np.float32)).astype(rgb.dtype)
    return grey, "hold real colour, as fundus photos and drawn layer lines do" if coloured else None
