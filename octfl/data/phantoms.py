"""Synthetic B-scans: a layered retina, speckle and one lesion for each class. They show no patient."""

from pathlib import Path

import numpy as np
from PIL import Image

from octfl.common.seeds import stream

CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
_HEIGHT, _WIDTH = 192, 256
_LAYERS = ((0.10, 0.62), (0.35, 0.42), (0.50, 0.24), (0.62, 0.40), (0.92, 0.16), (1.0, 0.55))
"""The retina's layers from the top down: the share of its thickness at which each ends, and its brightness."""


def _bump(x: np.ndarray, centre: float, width: float) -> np.ndarray:
    return np.exp(-(((x - centre) / width) ** 2))


def phantom(kind: str, rng: np.random.Generator) -> np.ndarray:
    """Draw one uint8 phantom of a class in `CLASSES`."""
    uniform = rng.uniform
    x, y = np.linspace(-1, 1, _WIDTH), np.linspace(0, 1, _HEIGHT)[:, None]
    fovea = uniform(-0.1, 0.1)
    floor = uniform(0.58, 0.7) + uniform(-0.05, 0.05) * x + uniform(-0.06, 0.02) * x**2
    thickness = uniform(0.14, 0.18) * (1 - uniform(0.35, 0.5) * _bump(x, fovea, uniform(0.13, 0.2)))
    lift = np.zeros_like(x)
    if kind == "DRUSEN":
        for _ in range(rng.integers(3, 7)):
            lift = np.maximum(lift, uniform(0.025, 0.05) * _bump(x, uniform(-0.55, 0.55), uniform(0.03, 0.06)))
    elif kind == "CNV":
        lift = uniform(0.07, 0.13) * _bump(x, fovea + uniform(-0.2, 0.2), uniform(0.18, 0.32))
    elif kind == "DME":
        thickness = thickness + uniform(0.1, 0.17) * _bump(x, fovea, uniform(0.25, 0.4))
    band = floor - lift
    top = floor - thickness - (0.9 if kind == "CNV" else 0.2) * lift
    depth = (y - top) / (band - top)

    image = np.select([depth < 0, *(depth < end for end, _ in _LAYERS)], [0.04, *(b for _, b in _LAYERS)])
    image = np.where(y >= band, 0.5 if kind == "CNV" else 0.3, image)
    image = np.where(y >= floor, 0.05 + 0.35 * np.exp(-np.abs(y - floor) / 0.09), image)
    image = np.where((y >= band) & (y < band + 0.022), 0.85, image)
    for _ in range(rng.integers(3, 7) if kind == "DME" else 0):
        across = (x - fovea - uniform(-0.25, 0.25)) / uniform(0.03, 0.08)
        image = np.where(across**2 + ((depth - uniform(0.35, 0.65)) / uniform(0.12, 0.25)) ** 2 < 1, 0.05, image)
    speckled = image * uniform(0.8, 1.1) * rng.gamma(10, 0.1, image.shape)
    return (speckled.clip(0, 0.96) * 255).astype(np.uint8)


def write_phantoms(folder: Path, per_class: int, seed: int, classes: tuple[str, ...] = CLASSES) -> None:
    """Write a data folder of phantoms, two to a made-up patient."""
    for k, kind in enumerate(classes):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for i in range(per_class):
            name = f"synthetic-{seed}p{k * per_class + i - i % 2}-{i % 2 + 1}.png"
            image = Image.fromarray(phantom(kind, stream(seed, "phantom", kind, i)))
            image.save(folder / kind / name, compress_level=1)
