"""The local training loop, and scoring without gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
import torch

from octfl.common.aborting import stop_if_aborted
from octfl.common.errors import RunError
from octfl.common.seeds import draw_seed
from octfl.models.backbones import Classifier
from octfl.training.device import Compute, Images
from octfl.training.features import Augment, Features, feature_augmenter

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
_SCORING_BATCH = {"cpu": 16, "cuda": 256}  # small batches stay in the CPU's cache
_SCORING_BATCH_OF_FEATURES = 256


class Diverged(RunError):
    """The error for a loss, or a model's output, that is no longer finite."""


@dataclass
class Batch:
    """The scans of one step.

    Attributes:
        scans: Shape (B,). Their numbers.
        plain: Their images, (B, 1, H, W), or on a frozen trunk their `Features`, before augmentation.
        augment: Gives a new random view of any images.
        epoch: Counted from 0.
        progress: The share of all steps that came before this one.
    """

    scans: np.ndarray
    plain: torch.Tensor
    augment: Augment
    compute: Compute
    epoch: int
    progress: float

    @cached_property
    def images(self) -> torch.Tensor:
        """The augmented images."""
        return self.augment(self.plain)

    def take(self, values: np.ndarray) -> torch.Tensor:
        """This batch's rows of an array with one row per scan, on the device."""
        return self.compute.tensor(values[self.scans])


Loss = Callable[[Classifier, Batch], torch.Tensor]
"""A function that gives the batch's loss, or one for each scan, which the loop averages."""


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of one call of `fit`, in which the optimiser starts afresh.

    Attributes:
        clip_norm: The norm at which the gradient is clipped.
        frozen_stages: How many of the backbone's first stages keep their weights and batch norm's statistics.
        keep_statistics: Batch norm uses its stored statistics, and leaves them as they are.
        private: More tensors to train, by SGD at `private_rate` and without weight decay.
        after_step: Called after each step of the optimiser.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    augment: Sequence[str]
    optimiser: Literal["adam", "sgd"] = "adam"
    momentum: float = 0.9
    clip_norm: float | None = None
    frozen_stages: int = 0
    keep_statistics: bool = False
    private: Sequence[torch.Tensor] = ()
    private_rate: float = 0.01
    after_step: Callable[[], None] | None = None


def batches(scans: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Shuffle, and cut into batches of nearly one size, so that no tiny last batch upsets batch norm."""
    count = min(math.ceil(len(scans) / batch_size), len(scans) // 2)
    return np.array_split(rng.permutation(scans), count) if count else []


def augmenter_for(images: Images, names: Sequence[str], seed: int, *, strong: bool = False) -> Augment:
    """Make the augmentation for batches of `images`. For `Features`, only a `strong` one uses their cached views."""
    if isinstance(images, Features):
        return feature_augmenter(seed, strong=strong)
    from octfl.data.preprocess.augment import augmenter  # MONAI is slow to import, and scoring does without it

    return augmenter(names, seed)


def _prepare_model(model: torch.nn.Module, recipe: Recipe, steps: int) -> None:
    """Set the training mode, the frozen stages and batch norm's momentum.

    A small site takes so few steps that, at the usual momentum, its batch statistics would lag its weights.
    """
    model.train(not recipe.keep_statistics)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = min(max(2 / max(steps, 1), 0.1), 0.5)
    if isinstance(model, Classifier):
        model.freeze(recipe.frozen_stages)


def _optimisers(model: torch.nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Make the model's optimiser, then that of the private tensors if there are any."""
    optimiser: torch.optim.Optimizer
    if recipe.optimiser == "sgd":
        optimiser = torch.optim.SGD(
            model.parameters(), recipe.learning_rate, recipe.momentum, weight_decay=recipe.weight_decay
        )
    else:
        betas = (recipe.momentum, 0.999)
        optimiser = torch.optim.Adam(
            model.parameters(), recipe.learning_rate, betas, weight_decay=recipe.weight_decay, fused=True
        )
    if not recipe.private:
        return [optimiser]
    return [optimiser, torch.optim.SGD(recipe.private, recipe.private_rate, recipe.momentum)]


def fit(
    model: ModelT,
    images: Images,
    scans: np.ndarray,
    loss: Callable[[ModelT, Batch], torch.Tensor],
    recipe: Recipe,
    compute: Compute,
    rng: np.random.Generator,
) -> float:
    """Train `model` in place on the rows `scans` of `images`, and return the last epoch's mean loss."""
    augment = augmenter_for(images, recipe.augment, draw_seed(rng))
    optimisers = _optimisers(model, recipe)
    _prepare_model(model, recipe, recipe.epochs * math.ceil(len(scans) / recipe.batch_size))
    mean = 0.0
    scaler = compute.scaler
    for epoch in range(recipe.epochs):
        total = torch.zeros((), device=compute.device)
        parts = batches(scans, recipe.batch_size, rng)
        for step, part in enumerate(parts):
            stop_if_aborted()
            progress = (epoch + step / len(parts)) / recipe.epochs
            with compute.autocast():
                batch = Batch(part, compute.images(images[part]), augment, compute, epoch, progress)
                value = loss(model, batch).mean()
            scaler.scale(value).backward()
            if recipe.clip_norm:
                scaler.unscale_(optimisers[0])
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
            for optimiser in optimisers:
                scaler.step(optimiser)
                optimiser.zero_grad()
            scaler.update()
            if recipe.after_step:
                recipe.after_step()
            total.add_(value.detach(), alpha=len(part))
        mean = total.item() / max(len(scans), 1)  # the epoch's only wait for the device
        if not math.isfinite(mean):
            raise Diverged("The loss is no longer finite. Lower 'learning_rate'.")
    return mean


def apply(function: Callable[[torch.Tensor], torch.Tensor], images: Images, compute: Compute) -> np.ndarray:
    """Apply `function` to every scan, in batches and without gradients."""
    size = _SCORING_BATCH_OF_FEATURES if isinstance(images, Features) else _SCORING_BATCH[compute.device.type]
    parts = []
    with torch.inference_mode():
        for start in range(0, len(images), size):
            stop_if_aborted()
            parts.append(function(compute.images(images[start : start + size])))
    found = torch.cat(parts).float().cpu().numpy()
    if not np.isfinite(found).all():
        raise Diverged("The model's outputs are not finite, as its training diverged. Lower 'learning_rate'.")
    return found


def features(model: Classifier, images: Images, compute: Compute) -> np.ndarray:
    """Pooled features, (N, D), in evaluation mode, without augmentation, in float32 throughout."""
    return apply(model.eval().features, images, compute)


def training_features(
    model: Classifier, images: Images, scans: np.ndarray, recipe: Recipe, compute: Compute, rng: np.random.Generator
) -> np.ndarray:
    """The pooled features of at least two `scans` as `fit` would meet them, with batch norm on shuffled batches."""
    parts = batches(np.arange(len(scans)), recipe.batch_size, rng)
    found = []
    _prepare_model(model, recipe, len(parts))
    with torch.no_grad(), compute.autocast():
        for part in parts:
            stop_if_aborted()
            found.append(model.features(compute.images(images[scans[part]])))
    return torch.cat(found).cpu().numpy()[np.argsort(np.concatenate(parts))]


def outputs(model: Classifier, images: Images, compute: Compute) -> tuple[np.ndarray, np.ndarray]:
    """Features, (N, D), and logits, (N, C), in evaluation mode, at the precision of training."""
    model.eval()
    with compute.autocast():
        both = apply(lambda batch: torch.cat(model.outputs(batch), dim=1), images, compute)
    return both[:, : -model.classes], both[:, -model.classes :]


def probabilities(model: Classifier, images: Images, compute: Compute) -> np.ndarray:
    """Class probabilities, (N, C), in evaluation mode, without augmentation, in float32 throughout."""
    model.eval()
    return apply(lambda batch: model(batch).softmax(dim=1), images, compute)
