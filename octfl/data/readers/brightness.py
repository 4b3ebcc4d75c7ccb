"""Stretching a file whose values keep to a sliver of their declared range, and which would otherwise load black.

OCT-Converter writes 0 to 100 into 16 bits, and many exports put 8 or 12 bits there. All frames of a file get one scale.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from octfl.data.readers.appearance import is_dim
from octfl.data.readers.frame import Frame

_PERCENT = 100
_USUAL_WHITES = sorted([_PERCENT, *(2**bits - 1 for bits in range(1, 17))])
_BULK = 0.995  # the share of a frame's pixels that are neither marks nor stray
_MAX_PEAK_OVER_BULK = 4


class _Window(NamedTuple):
    """The value that stands for black, and how far white lies above it."""

    black: int
    span: int


def _is_narrow(frame: Frame) -> bool:
    return is_dim(frame.pixels - frame.pixels.min(), frame.white)


def _peak(values: np.ndarray, white: int) -> int:
    """Find the brightest value, but for white marks and stray pixels."""
    unmarked = values[values < white // 2]
    bulk = np.quantile(unmarked, _BULK)
    return int(unmarked[unmarked <= _MAX_PEAK_OVER_BULK * bulk].max())


def _window(frames: Iterable[Frame]) -> _Window | None:
    """Find the smallest usual range that holds a file's values, unless some frame fills its own."""
    lows = []
    highs = []
    for frame in frames:
        if not _is_narrow(frame):
            return None
        low = int(frame.pixels.min())
        peak = _peak(frame.pixels - low, frame.white)
        if peak:
            lows.append(low)
            highs.append(low + peak)
    if not highs:
        return None
    is_raised = 2 * min(lows) > max(highs)  # as signed and inverted values are
    black = min(lows) if is_raised else 0
    return _Window(black, next(white for white in _USUAL_WHITES if white >= max(highs) - black))


def _is_dark(frame: Frame) -> bool:
    """Tell whether a frame keeps to the lowest quarter of its range, or to percentages in a larger range."""
    return frame.white > _PERCENT and bool(frame.pixels.max() <= max(_PERCENT, frame.white // 4))


def _filled_window(frames: Iterable[Frame]) -> _Window | None:
    """Find the usual range that a dark file fills exactly. A scan that is merely dark ends at any other value."""
    peak = 0
    for frame in frames:
        if not _is_dark(frame):
            return None
        if np.ptp(frame.pixels):
            peak = max(peak, int(frame.pixels.max()))
    return _Window(0, peak) if peak >= _PERCENT and peak in _USUAL_WHITES else None


def _stretched(frame: Frame, window: _Window) -> Frame:
    """Fill the frame's range. Its pixel hash stays that of the stored values, which audit logs hold."""
    shares = (frame.pixels.astype(np.float32) - window.black) / window.span
    return replace(
        frame,
        pixels=np.rint(shares.clip(0, 1) * frame.white).astype(frame.pixels.dtype),
        stretched=True,
        hashed_pixels=frame.pixels if frame.hashed_pixels is None else frame.hashed_pixels,
    )


def at_full_brightness(frames: Iterator[Frame], all_frames: Callable[[], Iterator[Frame]]) -> Iterator[Frame]:
    """Yield some frames of a file, stretched if need be. Only then is the whole file read again by `all_frames`."""
    first = next(frames, None)
    if first is None:
        return
    window = _window(all_frames()) if _is_narrow(first) else None
    if window is None and _is_dark(first):
        window = _filled_window(all_frames())
    for frame in chain([first], frames):
        yield _stretched(frame, window) if window else frame
