"""Judging whether a picture looks like an upright B-scan.

In a B-scan, each column runs from a dark background through a band of bright, speckled tissue and back, and few rows
do. Brightness rises sharply at the retina's surface, and fades slowly below it. The limits were set on real scans.
"""

from typing import NamedTuple

import numpy as np

from octfl.data.readers.findings import Flaw

_MIN_SIDE = 64
_SAMPLE_SIDE = 128
_BLOCK_SIDE = 4
_NEAR_WHITE = 0.97
_NEAR_BLACK = 0.03
_WEDGE_SHARE = 0.2  # of white pixels, above which a block belongs to a wedge left by alignment

_MAX_MEDIAN = 0.58
_MAX_FLOOR = 0.53
_MIN_LEVELNESS = -0.9
_MIN_LEVELNESS_ON_GREY = 0.8  # fundus pictures have about 0, and most scans with a grey background over 1
_MIN_LAYERING = 0.08  # noise has 0.03, and the noisiest of 3,706 real scans 0.11
_MIN_RISE = -0.25
_RISE_ROWS = 6

_FEW_LEVELS = 12
_MAX_SHARE_IN_FEW_LEVELS = 0.75
_MAX_TISSUE_SHARE_IN_FEW_LEVELS = 0.25
_TISSUE_LEVELS = slice(32, 245)


class Measures(NamedTuple):
    """The statistics of a picture that tell a B-scan from other pictures.

    Attributes:
        median: The median brightness.
        floor: A typical column's darkest value, as a share of its brightest.
        levelness: The log ratio of how strongly the columns and the rows cross a bright band.
    """

    median: float
    floor: float
    levelness: float


def sampled(pixels: np.ndarray, white: int) -> np.ndarray:
    """Pick a square of evenly spread pixels, scaled from 0 to 1."""
    rows, columns = (np.linspace(0, size - 1, _SAMPLE_SIDE).astype(int) for size in pixels.shape)
    return np.divide(pixels[rows].take(columns, axis=1), white, dtype=np.float32)


def _quantile(values: np.ndarray, denominator: int) -> float:
    """Return the value that lies 1/`denominator` of the way up the sorted values, without interpolation."""
    return np.sort(values, axis=None)[values.size // denominator]


def _pool_columns(values: np.ndarray) -> np.ndarray:
    """Average each `_BLOCK_SIDE` neighbouring columns."""
    weights = np.full(_BLOCK_SIDE, 1 / _BLOCK_SIDE, np.float32)
    return (values.reshape(-1, _BLOCK_SIDE) @ weights).reshape(*values.shape[:-1], -1)


def _is_drawn(sample: np.ndarray) -> bool:
    """Tell whether a few grey levels fill the picture, and its tissue lacks the speckle that even a dark scan has."""
    levels = np.rint(sample * 255).astype(np.int16)
    histogram = np.bincount(levels.ravel(), minlength=256)
    if np.sort(histogram)[-_FEW_LEVELS:].sum() <= _MAX_SHARE_IN_FEW_LEVELS * sample.size:
        return False
    tissue_histogram = np.sort(histogram[_TISSUE_LEVELS])
    if tissue_histogram[-_FEW_LEVELS // 2 :].sum() < _MAX_TISSUE_SHARE_IN_FEW_LEVELS * tissue_histogram.sum():
        return False
    is_tissue = (levels >= _TISSUE_LEVELS.start) & (levels < _TISSUE_LEVELS.stop)
    steps = np.abs(np.diff(levels))[is_tissue[:, 1:]]
    is_smooth = np.count_nonzero(steps <= 4) >= steps.size / 2
    return bool(is_smooth or np.count_nonzero(histogram) <= _FEW_LEVELS)


def _band_contrast(blocks: np.ndarray) -> float:
    """Measure how far the brightest band rises above the dark on both its sides, in at least three columns of four."""
    darkest_above = np.minimum.accumulate(blocks)
    darkest_below = np.minimum.accumulate(blocks[::-1])[::-1]
    contrasts = (blocks - np.maximum(darkest_above, darkest_below)).max(axis=0)
    return float(_quantile(contrasts, 4)) + 0.01


def _floor(blocks: np.ndarray, wedges: np.ndarray) -> float:
    """Measure a typical column's darkest block against its brightest, away from white wedges and a black surround."""
    black = np.pad(blocks < _NEAR_BLACK, 1)
    near_black = black[:-2] | black[1:-1] | black[2:]
    near_black = near_black[:, :-2] | near_black[:, 1:-1] | near_black[:, 2:]
    inside = ~(near_black | wedges)
    columns = inside.sum(axis=0) > len(blocks) // 2
    darkest = np.where(inside, blocks, 1).min(axis=0)[columns]
    brightest = np.where(inside, blocks, 0).max(axis=0)[columns]
    return float(_quantile(darkest / brightest, 2)) if len(darkest) > len(blocks) // 4 else 0.0


def measures(sample: np.ndarray, aspect: float) -> Measures:
    """Measure a sample of a picture whose width over its height is `aspect`."""
    layers = np.stack([sample, sample > _NEAR_WHITE])
    row_sums = layers.reshape(2, -1, _BLOCK_SIDE, _SAMPLE_SIDE).sum(axis=2)
    blocks, white_shares = _pool_columns(row_sums) / _BLOCK_SIDE
    wedges = white_shares > _WEDGE_SHARE

    ordered = np.sort(blocks, axis=None)
    median_with_wedges = ordered[ordered.size // 2]
    median_without_wedges = ordered[int((~wedges).sum()) // 2]
    median = (median_with_wedges + median_without_wedges) / 2

    blanked = np.where(wedges, ordered[ordered.size // 10], blocks)
    levelness = np.log(_band_contrast(blanked) / _band_contrast(blanked.T))
    levelness += 1.5 * np.log(np.clip(aspect, 2 / 3, 4))  # a wide scan's layers are steeper in the square sample
    return Measures(float(median), _floor(blocks, wedges), float(levelness))


def layering(sample: np.ndarray) -> float:
    """Measure the share of the columns' variance that lies between their blocks, rather than within them."""
    blocks = sample.reshape(-1, _BLOCK_SIDE, _SAMPLE_SIDE // (2 * _BLOCK_SIDE), 2 * _BLOCK_SIDE).mean(axis=(1, 3))
    return float(blocks.var(axis=0).mean() / (sample.var(axis=0).mean() + 1e-9))


def rise(sample: np.ndarray) -> float:
    """Measure the skewness of the vertical gradient, from -1 to 1. It is positive in an upright B-scan."""
    columns, white_shares = _pool_columns(np.stack([sample, sample > _NEAR_WHITE]))
    wedges = np.pad(white_shares > _WEDGE_SHARE, ((2, 2), (0, 0)))
    near_wedges = np.any([wedges[shift : shift + _SAMPLE_SIDE] for shift in range(5)], axis=0)
    tissue = np.where(near_wedges, 0, columns - _quantile(columns, 10))
    smoothed = (tissue[:-2] + tissue[1:-1] + tissue[2:]).clip(0) / 3
    normalised = np.sqrt(smoothed / (smoothed.max(axis=0) + 0.02) + 0.05)
    gradient = normalised[_RISE_ROWS:] - normalised[:-_RISE_ROWS]
    cubes = gradient * gradient * gradient
    return float(cubes.sum() / (np.abs(cubes).sum() + 1e-6))


def is_dim(pixels: np.ndarray, white: int) -> bool:
    """Tell whether a picture keeps to the bottom of its range, but for white marks and a few other pixels.

    The bottom is the lowest sixteenth, or at 16 bits the lowest quarter, which 14-bit values fill.
    """
    row_step, column_step = (max(1, size // _MIN_SIDE) for size in pixels.shape)
    sample = pixels[::row_step, ::column_step]
    bottom = white / 4 if white == 2**16 - 1 else white / 16
    lit = np.count_nonzero((sample >= bottom) & (sample < white * _NEAR_WHITE))
    return bool(lit < 0.005 * sample.size)


def find_flaw(pixels: np.ndarray, white: int) -> Flaw | None:
    """Say how a picture differs from an upright B-scan. Tiny, blank and dim pictures pass."""
    height, width = pixels.shape
    if min(height, width) < _MIN_SIDE:
        return None
    sample = sampled(pixels, white)
    dim = is_dim(pixels, white)
    if dim or np.ptp(sample) < 1 / 8:
        levels = len(np.unique(sample))
        if 1 < levels <= _FEW_LEVELS:
            return Flaw.DRAWN
        return None if dim or levels == 1 else Flaw.NO_LAYERS
    aspect = width / height
    measured = measures(sample, aspect)
    too_bright = measured.median > _MAX_MEDIAN
    if too_bright and measures(1 - sample, aspect).floor <= _MAX_FLOOR and not _is_drawn(1 - sample):
        return Flaw.INVERTED
    if _is_drawn(sample):
        return Flaw.DRAWN
    if measured.levelness < _MIN_LEVELNESS and measures(sample.T, 1 / aspect).floor <= _MAX_FLOOR:
        return Flaw.SIDEWAYS
    evenly_grey = measured.floor > _MAX_FLOOR and measured.levelness < _MIN_LEVELNESS_ON_GREY
    if too_bright or evenly_grey or layering(sample) < _MIN_LAYERING:
        return Flaw.NO_LAYERS
    return Flaw.UPSIDE_DOWN if rise(sample) < _MIN_RISE else None
