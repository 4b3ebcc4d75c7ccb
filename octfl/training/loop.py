"""The local training loop, and scoring without gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from octfl.data.augment import augmenter
from octfl.data.cache import Rows
from octfl.errors import RunError
from octfl.models.backbones import Classifier
from octfl.seeds import draw_seed
from octfl.training.device import Compute

_SCORING_BATCH = {"cpu": 16, "cuda": 256}  # small batches stay in the CPU's cache

Loss = Callable[[Classifier, torch.Tensor, np.ndarray], torch.Tensor]
"""From the model, a batch of augmented images and those scans' numbers, to each scan's loss."""


class Diverged(RunError):
    """The loss is no longer a number."""


@dataclass(frozen=True)
class Recipe:
    """How to optimise. Adam starts afresh in each call of `fit`."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    augment: Sequence[str]


def batches(scans: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Shuffle, and cut into batches of nearly one size, so that no tiny last batch upsets batch norm."""
    count = min(math.ceil(len(scans) / batch_size), len(scans) // 2)
    return np.array_split(rng.permutation(scans), count) if count else []


def _pace_batch_norm(model: Classifier, steps: int) -> None:
    """A small site takes so few steps that, at the usual momentum, its statistics would lag its weights."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = min(max(2 / max(steps, 1), 0.1), 0.5)


def fit(
    model: Classifier,
    images: Rows,
    scans: np.ndarray,
    loss: Loss,
    recipe: Recipe,
    compute: Compute,
    rng: np.random.Generator,
) -> float:
    """Train `model` in place on the rows `scans` of `images`, and return the last epoch's mean loss."""
    augment = augmenter(recipe.augment, draw_seed(rng))
    optimiser = torch.optim.Adam(model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.autocast_type == torch.float16)
    model.train()
    _pace_batch_norm(model, recipe.epochs * math.ceil(len(scans) / recipe.batch_size))
    mean = 0.0
    for _ in range(recipe.epochs):
        total = torch.zeros((), device=compute.device)
        for batch in batches(scans, recipe.batch_size, rng):
            inputs = augment(compute.images(images[batch]))
            with compute.autocast():
                losses = loss(model, inputs, batch)
            scaler.scale(losses.mean()).backward()
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
            total += losses.detach().sum()
        mean = total.item() / max(len(scans), 1)  # the epoch's only wait for the device
        if not math.isfinite(mean):
            raise Diverged("The loss is no longer finite. Lower 'learning_rate'.")
    return mean


def _apply(function: Callable[[torch.Tensor], torch.Tensor], images: Rows, compute: Compute) -> np.ndarray:
    size = _SCORING_BATCH[compute.device.type]
    with torch.inference_mode():
        parts = [function(compute.images(images[i : i + size])) for i in range(0, len(images), size)]
    return torch.cat(parts).cpu().numpy()


def features(model: Classifier, images: Rows, compute: Compute) -> np.ndarray:
    """Shape (N, D). Pooled features in evaluation mode, without augmentation, in float32 throughout."""
    return _apply(model.eval().features, images, compute)


def probabilities(model: Classifier, images: Rows, compute: Compute) -> np.ndarray:
    """Shape (N, C). The softmax in evaluation mode, without augmentation, in float32 throughout."""
    return _apply(lambda batch: model.eval()(batch).softmax(dim=1), images, compute)


def confusion(model: Classifier, images: Rows, labels: np.ndarray, compute: Compute) -> np.ndarray:
    """Shape (C, C). Counts of scans by label (rows) and by the model's prediction (columns)."""
    table = np.zeros((model.head.out_features,) * 2, dtype=np.int64)
    if len(images):
        with compute.autocast():
            np.add.at(table, (labels, _apply(model.eval(), images, compute).argmax(axis=1)), 1)
    return table
