"""Giving each site's scans a look of their own, as different scanners and exports do."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from octfl.data.preprocess.retina import blank_wedges, resize
from octfl.experiments.split.partition import TEST

_BACKGROUND_PERCENTILE = 25
_GRAINS_ACROSS = 384


@dataclass(frozen=True)
class Look:
    """One scanner's or export's way of drawing a B-scan.

    Attributes:
        depth: The picture's height as a multiple of the source's. The retina stays in the middle.
        blur: The standard deviation of a Gaussian blur, as a share of the picture's width.
        speckle: The standard deviation of multiplicative, log-normal grain.
        gamma: The exponent of the grey scale.
        black: The grey level, from 0 to 1, that black becomes. Below 0, faint tissue is lost.
        white: The grey level that white becomes.
    """

    name: str
    depth: float = 1.0
    blur: float = 0.0
    speckle: float = 0.0
    gamma: float = 1.0
    black: float = 0.0
    white: float = 1.0

    def draw(self, scan: np.ndarray, pixel_hash: str) -> Image.Image:
        """Draw a scan, (H, W) from 0 to 1, in this look. The grain follows from the hash, so copies stay identical."""
        image = _with_depth(blank_wedges(scan), self.depth)
        height, width = image.shape
        image = ndimage.gaussian_filter(image, self.blur * width)
        if self.speckle:
            rng = np.random.default_rng(int(pixel_hash[:16], 16))
            grains = (max(1, _GRAINS_ACROSS * height // width), _GRAINS_ACROSS)
            grain = rng.lognormal(-(self.speckle**2) / 2, self.speckle, grains).astype(np.float32)
            image = image * resize(grain, (height, width))
        levels = self.black + (self.white - self.black) * image.clip(0, 1) ** self.gamma
        return Image.fromarray(np.rint(levels.clip(0, 1) * 255).astype(np.uint8))


LOOKS = (
    Look("close-up", depth=0.6),
    Look("wide", depth=1.5, gamma=0.9),
    Look("grainy", speckle=0.6, black=-0.06, white=1.15),
    Look("faded", speckle=0.15, gamma=0.75, black=0.22, white=0.85),
    Look("soft", blur=0.004, gamma=1.4, white=1.2),
    Look("grainy close-up", depth=0.5, speckle=0.6, black=-0.06, white=1.15),
)


def _with_depth(image: np.ndarray, depth: float) -> np.ndarray:
    """Cut or extend the picture to `depth` times its height, around its brightest rows."""
    source_height = len(image)
    height = max(1, round(depth * source_height))
    if height >= source_height:
        above = (height - source_height) // 2
        background = np.percentile(image, _BACKGROUND_PERCENTILE)
        return np.pad(image, ((above, height - source_height - above), (0, 0)), constant_values=background)
    brightness = ndimage.uniform_filter1d(image.mean(axis=1), max(1, source_height // 4))
    top = np.clip(brightness.argmax() - height // 2, 0, source_height - height)
    return image[top : top + height]


def site_looks(sites: int, rng: np.random.Generator) -> list[Look]:
    """Choose each site's look. They differ, unless there are more sites than looks."""
    order = rng.permutation(len(LOOKS))
    return [LOOKS[order[site % len(LOOKS)]] for site in range(sites)]


def scanning_sites(place: np.ndarray, groups: np.ndarray, sites: int, rng: np.random.Generator) -> np.ndarray:
    """Give the site whose look each scan gets: its own, or for a test patient one drawn at random."""
    drawn = rng.integers(sites, size=groups.max() + 1)
    return np.where(place == TEST, drawn[groups], place)
