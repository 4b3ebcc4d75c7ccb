"""A small conditional GAN that generates scans of a site's rare classes. Neither it nor they leave the site."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from octfl.common.seeds import draw_seed
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Record
from octfl.methods.common.vectors import one_hot
from octfl.models.weights import seeded
from octfl.training.loop import Batch, Recipe, fit

_NOISE_SIZE = 32
_IMAGE_SIDE = 64
_CHANNELS = (64, 32, 16, 8)  # of the generator's feature maps, from 4 × 4 pixels to 32 × 32
_SMALLEST_MAP = (_CHANNELS[0], 4, 4)
_SMALLEST_MAP_SIZE = _CHANNELS[0] * 4 * 4
_CLASS_SCALE = 4  # so that the one-hot class is not lost among the noise inputs
_TRAINING_BATCH = 16
_SAMPLING_BATCH = 256
_TAIL_SHARE = 0.2


class SyntheticScans(Record):
    """One synthetic scan for each real scan of a tail class.

    Attributes:
        twin_of: Shape (M,). The indices of those real scans.
        labels: Shape (M,). The class that each was generated for.
        pixels: Shape (M, H, W), uint8.
        quality: Shape (M,). The discriminator's probability that each is real.
    """

    twin_of: np.ndarray
    labels: np.ndarray
    pixels: np.ndarray
    quality: np.ndarray


class _Discriminator(nn.Module):
    """Has one real-or-fake logit per class, and returns that of each image's one-hot class."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((1, *reversed(_CHANNELS))):
            layers += [nn.Conv2d(inputs, outputs, kernel_size=4, stride=2, padding=1), nn.LeakyReLU(0.2)]
        self.logits = nn.Sequential(*layers, nn.Flatten(), nn.Linear(_SMALLEST_MAP_SIZE, classes))

    def forward(self, images: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return (self.logits(images * 2 - 1).float() * classes).sum(dim=1)


def _upsampling(inputs: int, outputs: int) -> nn.Module:
    return nn.ConvTranspose2d(inputs, outputs, kernel_size=4, stride=2, padding=1)


class _Gan(nn.Module):
    """The generator and the discriminator. Classes are one-hot, and images are `_IMAGE_SIDE` pixels square."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        blocks: list[nn.Module] = []
        for inputs, outputs in pairwise(_CHANNELS):
            blocks += [_upsampling(inputs, outputs), nn.GroupNorm(4, outputs), nn.ReLU()]
        self.generator = nn.Sequential(
            nn.Linear(_NOISE_SIZE + classes, _SMALLEST_MAP_SIZE),
            nn.Unflatten(1, _SMALLEST_MAP),
            nn.ReLU(),
            *blocks,
            _upsampling(_CHANNELS[-1], 1),
            nn.Sigmoid(),
        )
        self.discriminator = _Discriminator(classes)

    def forward(self, noise: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return self.generator(torch.cat([noise, classes * _CLASS_SCALE], dim=1)).float()

    def loss(self, real: torch.Tensor, noise: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """The sum of the discriminator's and the generator's losses. Each network gets only its own loss's gradient."""
        fake = self(noise, classes)
        frozen = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        generator_logits = torch.func.functional_call(self.discriminator, frozen, (fake, classes))
        real_logits = self.discriminator(real, classes)
        fake_logits = self.discriminator(fake.detach(), classes)
        return functional.softplus(torch.stack([-real_logits, fake_logits, -generator_logits])).sum(dim=0)


def tail_classes(counts: np.ndarray, min_count: int) -> np.ndarray:
    """The classes with at least `min_count` scans, but under a fifth of the largest class's."""
    return np.flatnonzero((counts >= min_count) & (counts < _TAIL_SHARE * counts.max()))


def _resize(images: torch.Tensor, side: int) -> torch.Tensor:
    return functional.interpolate(images, size=(side, side), mode="bilinear", antialias=True)


def _draw_noise(site: Site[Any], count: int, rng: np.random.Generator) -> torch.Tensor:
    return site.compute.tensor(rng.standard_normal((count, _NOISE_SIZE)))


def _train_gan(site: Site[Any], steps: int, rng: np.random.Generator) -> _Gan:
    """Train a GAN on the site's labelled scans, drawing each class equally often."""
    with seeded(draw_seed(rng)):
        gan = _Gan(site.classes).to(site.compute.device)
    labels = site.labels.current
    counts = site.class_counts()
    classes = one_hot(labels, site.classes)
    usable = np.flatnonzero((labels >= 0) & (counts[labels] >= site.min_class_count))
    sampling_weights = 1 / counts[labels[usable]]
    scans = rng.choice(usable, steps * _TRAINING_BATCH, p=sampling_weights / sampling_weights.sum())

    def loss(gan: _Gan, batch: Batch) -> torch.Tensor:
        noise = _draw_noise(site, len(batch.scans), rng)
        return gan.loss(_resize(batch.images, _IMAGE_SIDE), noise, batch.take(classes))

    recipe = Recipe(
        epochs=1,
        batch_size=_TRAINING_BATCH,
        learning_rate=1e-3,
        weight_decay=0,
        augment=site.settings.augment,
        momentum=0.5,
    )
    fit(gan, site.images, scans, loss, recipe, site.compute, rng)
    return gan


def synthesise(site: Site[Any], steps: int) -> SyntheticScans:
    """Train a GAN for `steps` steps, and generate one scan for each real scan of a tail class."""
    labels = site.labels.current
    tail = np.flatnonzero(np.isin(labels, tail_classes(site.class_counts(), site.min_class_count)))
    if not len(tail):
        return SyntheticScans(twin_of=tail, labels=tail, pixels=np.zeros((0, 1, 1), np.uint8), quality=np.zeros(0))
    rng = site.rng("generator")
    gan = _train_gan(site, steps, rng)
    pixels = []
    quality = []
    with torch.inference_mode():
        for classes in site.compute.tensor(one_hot(labels[tail], site.classes)).split(_SAMPLING_BATCH):
            fake = gan(_draw_noise(site, len(classes), rng), classes)
            quality.append(gan.discriminator(fake, classes).sigmoid().cpu().numpy())
            images = _resize(fake, site.settings.image_size)[:, 0]
            pixels.append((images * 255).round().byte().cpu().numpy())
    return SyntheticScans(
        twin_of=tail, labels=labels[tail], pixels=np.concatenate(pixels), quality=np.concatenate(quality)
    )
