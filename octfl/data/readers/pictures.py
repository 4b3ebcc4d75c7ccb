"""Reducing an exported picture or screenshot, which may hold colour and more than the B-scan, to one grey channel."""

import numpy as np

from octfl.data.readers.findings import Flaw
from octfl.data.readers.frame import Crop

_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
_BLOCK_ROWS = 24
_MIN_STEP = 0.1  # of brightness, across a seam


def _to_grey(rgb: np.ndarray) -> tuple[np.ndarray, bool]:
    """Reduce (H, W, 3) to one channel, and tell whether the picture holds real colour."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red, False
    coloured_pixels = np.ptp(rgb, axis=-1) > np.iinfo(rgb.dtype).max // 8
    return np.rint(rgb @ _LUMA).astype(rgb.dtype), bool(coloured_pixels.mean() > 0.002)


def _has_two_panels(pixels: np.ndarray, white: int) -> bool:
    """Tell whether a vertical seam divides a panel that is bright from top to bottom from one that is mostly dark.

    The layers of a B-scan run across the whole picture, so no column of it differs from its neighbour in most rows.
    White wedges and black padding do make such seams, but have no texture. The edge of a shadow stops at the retina.
    """
    height, width = pixels.shape
    stride = height // (4 * _BLOCK_ROWS)
    if width < 1.3 * height or not stride:
        return False
    sample = pixels[::stride, ::stride]
    rows, columns = (size // 4 for size in sample.shape)
    blocks = sample[: 4 * rows, : 4 * columns].reshape(rows, 4, columns, 4).mean(axis=(1, 3), dtype=np.float32) / white
    return _has_bright_panel_on_left(blocks) or _has_bright_panel_on_left(blocks[:, ::-1])


def _has_bright_panel_on_left(blocks: np.ndarray) -> bool:
    rows, columns = blocks.shape
    darkens = blocks[:, 1:-2] - blocks[:, 3:] > _MIN_STEP
    is_not_wedge = blocks[:, :-3] < 0.9
    steps = darkens & is_not_wedge
    in_most_rows = steps.mean(axis=0) > 0.5
    above_the_retina = steps[: rows // 4].mean(axis=0) > 0.5
    for seam in np.flatnonzero(in_most_rows & above_the_retina):
        leaves_two_panels = rows // 2 <= seam <= columns - rows // 2
        if leaves_two_panels and blocks[:, seam + 3 :].max() > 2 * _MIN_STEP:
            return True
    return False


def grey_scan(values: np.ndarray, white: int, crop: Crop | None) -> tuple[np.ndarray, Flaw | None]:
    """Crop (H, W) or (H, W, 3) values and make them grey. Return a flaw too if they seem to be no plain B-scan."""
    pixels = crop(values) if crop else values
    coloured = False
    if pixels.ndim == 3:
        pixels, coloured = _to_grey(pixels)
    if _has_two_panels(pixels, white):
        return pixels, Flaw.SIDE_BY_SIDE
    return pixels, Flaw.COLOUR if coloured else None
