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


def _lift(kind: str, x: np.ndarray, fovea: float, rng: np.random.Generator) -> np.ndarray:
    """Draw how far drusen or a neovascular membrane lift the pigment epithelium in each column."""
    if kind == "CNV":
        return rng.uniform(0.07, 0.13) * _bump(x, fovea + rng.uniform(-0.2, 0.2), rng.uniform(0.18, 0.32))
    lift = np.zeros_like(x)
    if kind == "DRUSEN":
        for _ in range(rng.integers(3, 7)):
            druse = rng.uniform(0.025, 0.05) * _bump(x, rng.uniform(-0.55, 0.55), rng.uniform(0.03, 0.06))
            lift = np.maximum(lift, druse)
    return lift


def phantom(kind: str, rng: np.random.Generator) -> np.ndarray:
    """Draw one uint8 phantom of a class in `CLASSES`."""
    uniform = rng.uniform
    x = np.linspace(-1, 1, _WIDTH)
    y = np.linspace(0, 1, _HEIGHT)[:, None]
    fovea = uniform(-0.1, 0.1)
    choroid = uniform(0.58, 0.7) + uniform(-0.05, 0.05) * x + uniform(-0.06, 0.02) * x**2
    thickness = uniform(0.14, 0.18) * (1 - uniform(0.35, 0.5) * _bump(x, fovea, uniform(0.13, 0.2)))
    lift = _lift(kind, x, fovea, rng)
    if kind == "DME":
        thickness = thickness + uniform(0.1, 0.17) * _bump(x, fovea, uniform(0.25, 0.4))
    epithelium = choroid - lift
    surface = choroid - thickness - (0.9 if kind == "CNV" else 0.2) * lift
    depth = (y - surface) / (epithelium - surface)

    ends, brightnesses = zip(*_LAYERS, strict=True)
    image = np.select([depth < end for end in (0, *ends)], [0.04, *brightnesses])
    image = np.where(y >= epithelium, 0.5 if kind == "CNV" else 0.3, image)
    image = np.where(y >= choroid, 0.05 + 0.35 * np.exp(-np.abs(y - choroid) / 0.09), image)
    image = np.where((y >= epithelium) & (y < epithelium + 0.022), 0.85, image)
    cysts = rng.integers(3, 7) if kind == "DME" else 0
    for _ in range(cysts):
        across = (x - fovea - uniform(-0.25, 0.25)) / uniform(0.03, 0.08)
        down = (depth - uniform(0.35, 0.65)) / uniform(0.12, 0.25)
        image = np.where(across**2 + down**2 < 1, 0.05, image)
    speckled = image * uniform(0.8, 1.1) * rng.gamma(10, 0.1, image.shape)
    return (speckled.clip(0, 0.96) * 255).astype(np.uint8)


def write_phantoms(folder: Path, per_class: int, seed: int, classes: tuple[str, ...] = CLASSES) -> None:
    """Write a data folder of phantoms, two to a made-up patient."""
    for class_number, kind in enumerate(classes):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            patient = class_number * per_class + index - index % 2
            name = f"synthetic-{seed}p{patient}-{index % 2 + 1}.png"
            image = Image.fromarray(phantom(kind, stream(seed, "phantom", kind, index)))
            image.save(folder / kind / name, compress_level=1)
