"""Flattening a B-scan and cropping it to the retina. Images are (H, W) float32 from 0 to 1."""

import numpy as np
from PIL import Image
from scipy import ndimage

from octfl.data.records import SIDE, Preparation

_ABOVE, _BELOW = 96, 32  # rows kept on either side of the fitted curve, out of SIDE
_NEAR_WHITE = 249.5 / 255
_MIN_SLAB_AREA = 150  # in pixels of a SIDE square
_MIN_SLAB_THICKNESS = 6
_RIM = 3  # compression and interpolation leave a bright rim this wide along a wedge
_MIN_ROW_VARIANCE_SHARE = 0.15
_MIN_CHOROID_BRIGHTNESS = 0.08  # as a share of the outer retina's


def resize(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Scale to that many rows and columns, with anti-aliasing."""
    return np.asarray(Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR))


def blank_wedges(image: np.ndarray) -> np.ndarray:
    """Blacken the white that alignment leaves along the borders.

    Only unbroken runs of white that start at a border go, so saturated tissue inside the scan stays.
    """
    white = image >= _NEAR_WHITE
    blanked = image.copy()
    for turns in range(4):
        lines = np.rot90(white, turns)
        target = np.rot90(blanked, turns)
        if lines[:, 0].any():
            runs = lines.argmin(axis=1)  # 0 for an all-white line, which the crossing runs remove
            runs = ndimage.maximum_filter1d(np.where(runs > 0, runs + _RIM, 0), 2 * _RIM + 1)
            reach = min(runs.max(), lines.shape[1])
            target[:, :reach][np.arange(reach) < runs[:, None]] = 0
    return blanked


def blank_slabs(image: np.ndarray) -> np.ndarray:
    """Blacken solid white areas that no run from a border reaches, as when an aligned scan is turned again.

    A saturated layer of the retina is too thin to count as one.
    """
    white = image >= _NEAR_WHITE
    if np.count_nonzero(white) < _MIN_SLAB_AREA:
        return image
    regions, _ = ndimage.label(white)
    thick = np.unique(regions[ndimage.minimum_filter(white, _MIN_SLAB_THICKNESS)])
    areas = np.bincount(regions.ravel())[thick]
    slabs = np.isin(regions, thick[areas >= _MIN_SLAB_AREA])
    return np.where(ndimage.binary_dilation(slabs, iterations=_RIM), np.float32(0), image)


def outer_retina(image: np.ndarray) -> np.ndarray:
    """Fit a parabola to the bright outer band, and return its row in each column, shape (W,).

    The fit follows the bottom of each column's bright tissue, which oedema does not move. It discounts
    columns that lie off the curve, most of all those above it, where drusen and detachments lift the band.
    """
    smooth = ndimage.uniform_filter(image, 7)
    brightness = np.maximum(smooth - np.percentile(smooth[::2, ::2], 80), 0) ** 2
    cumulative = np.cumsum(brightness, axis=0)
    mass = cumulative[-1]
    has_tissue = mass > 1e-6
    if np.count_nonzero(has_tissue) < 8:
        centred = _ABOVE + (len(image) - _ABOVE - _BELOW) // 2
        return np.full(image.shape[1], float(centred))
    bottoms = (cumulative < 0.85 * mass).sum(axis=0)
    powers = np.vander(np.linspace(-1, 1, image.shape[1]), 3)
    prior_weights = np.minimum(mass / np.median(mass[has_tissue]), 1)
    weights = prior_weights
    for _ in range(10):  # iteratively reweighted least squares, with an asymmetric Cauchy loss
        weighted = powers.T * weights
        curve = powers @ np.linalg.solve(weighted @ powers + 1e-9 * np.eye(3), weighted @ bottoms)
        residuals = bottoms - curve
        scales = np.where(residuals < 0, 2, 6)
        weights = prior_weights / (1 + (residuals / scales) ** 2)
    return curve


def _blanked_and_scaled(image: np.ndarray, height: int) -> np.ndarray:
    return blank_slabs(resize(blank_wedges(image), (height, SIDE)))


def flatten(image: np.ndarray, height: int = SIDE) -> np.ndarray:
    """Scale to `height` rows, straighten the retina and keep the rows around it: by default, half of them."""
    scaled = _blanked_and_scaled(image, height)
    curve = outer_retina(scaled)
    whole_rows = np.floor(curve)
    fractions = (curve - whole_rows).astype(np.float32)
    rows = whole_rows.astype(int) + np.arange(-_ABOVE, _BELOW + 1)[:, None]
    padded = np.pad(scaled, ((1, 1), (0, 0)))  # rows beyond the scan are black
    band = np.take_along_axis(padded, np.clip(rows, -1, height) + 1, axis=0)
    return band[:-1] * (1 - fractions) + band[1:] * fractions


def prepare(image: np.ndarray, preparation: Preparation, depth: float | None = None) -> np.ndarray:
    """Turn a B-scan, `depth` millimetres deep if that is known, into the network's input, in uint8."""
    if preparation.mode != "paper":
        image = flatten(image, preparation.rows(depth))
    return np.rint(resize(image, preparation.shape) * 255).clip(0, 255).astype(np.uint8)


def unprepare(
    values: np.ndarray, image: np.ndarray, preparation: Preparation, depth: float | None = None
) -> np.ndarray:
    """Put `values`, one for each pixel of the prepared `image`, back on its own pixels, with 0 outside the crop."""
    if preparation.mode != "paper":
        rows, columns = np.mgrid[: preparation.rows(depth), :SIDE]
        curve = outer_retina(_blanked_and_scaled(image, len(rows)))
        band = resize(values, (_ABOVE + _BELOW, SIDE))
        values = ndimage.map_coordinates(band, [rows - curve + _ABOVE, columns], order=1)
    return resize(values, image.shape)


def layered_and_upright(bands: np.ndarray) -> np.ndarray:
    """Shape (2, N). Whether each scan that `BAND` prepared has level layers, and also the choroid's glow below them.

    A few real scans in a hundred fail, so this tells only of many scans together.
    """
    blocks = bands.reshape(len(bands), 28, 4, 28, 8).mean(axis=(2, 4), dtype=np.float32)
    layered = blocks.mean(axis=2).var(axis=1) > _MIN_ROW_VARIANCE_SHARE * blocks.var(axis=(1, 2))
    profiles = np.median(blocks, axis=2)
    profiles -= profiles.min(axis=1, keepdims=True)
    outer_band = profiles[:, 16:22].max(axis=1)
    choroid = profiles[:, 23:26].mean(axis=1)
    return np.stack([layered, layered & (choroid > _MIN_CHOROID_BRIGHTNESS * outer_band)])
