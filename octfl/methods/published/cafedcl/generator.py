"""A small conditional GAN that makes more scans of a site's rare classes. Neither it nor they leave the site."""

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

_NOISE, _SIDE, _BATCH, _WIDTHS = 32, 64, 16, (64, 32, 16, 8)
_TAIL_SHARE = 0.2


class SyntheticScans(Record):
    """One synthetic scan for each real scan of a tail class.

    Attributes:
        twin_of: Shape (M,). The numbers of those real scans.
        labels: Shape (M,). The class that each was made as.
        pixels: Shape (M, H, W), uint8.
        quality: Shape (M,). The discriminator's probability that each is real.
    """

    twin_of: np.ndarray
    labels: np.ndarray
    pixels: np.ndarray
    quality: np.ndarray


class _Discriminator(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        steps = [(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2)) for a, b in pairwise((1, *_WIDTHS[::-1]))]
        self.scores = nn.Sequential(*sum(steps, ()), nn.Flatten(), nn.Linear(_WIDTHS[0] * 16, classes))

    def forward(self, images: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return (self.scores(images * 2 - 1).float() * classes).sum(dim=1)


class _Gan(nn.Module):
    """The generator and the discriminator. Classes are one-hot, and images `_SIDE` pixels square."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        steps = [(nn.ConvTranspose2d(a, b, 4, 2, 1), nn.GroupNorm(4, b), nn.ReLU()) for a, b in pairwise(_WIDTHS)]
        start = nn.Linear(_NOISE + classes, _WIDTHS[0] * 16), nn.Unflatten(1, (_WIDTHS[0], 4, 4)), nn.ReLU()
        self.generator = nn.Sequential(
            *start, *sum(steps, ()), nn.ConvTranspose2d(_WIDTHS[-1], 1, 4, 2, 1), nn.Sigmoid()
        )
        self.discriminator = _Discriminator(classes)

    def forward(self, noise: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        return self.generator(torch.cat([noise, classes * 4], dim=1)).float()

    def loss(self, real: torch.Tensor, noise: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """The sum of the generator's and the discriminator's losses. Each gets gradient only from its own."""
        made, judge = self(noise, classes), self.discriminator
        fixed = {name: tensor.detach() for name, tensor in judge.named_parameters()}
        fooled = torch.func.functional_call(judge, fixed, (made, classes))
        return functional.softplus(torch.stack([-judge(real, classes), judge(made.detach(), classes), -fooled])).sum(0)


def tail_classes(counts: np.ndarray, least: int) -> np.ndarray:
    """The classes with at least `least` scans, but under a fifth of the largest class's."""
    return np.flatnonzero((counts >= least) & (counts < _TAIL_SHARE * counts.max()))


def _resized(images: torch.Tensor, side: int) -> torch.Tensor:
    return functional.interpolate(images, size=(side, side), mode="bilinear", antialias=True)


def synthesise(site: Site[Any], steps: int) -> SyntheticScans:
    """Train a generator on the site's labelled scans, with each class drawn equally often, and sample the tail."""
    labels, counts, compute, rng = site.labels.current, site.class_counts(), site.compute, site.rng("generator")
    tail = np.flatnonzero(np.isin(labels, tail_classes(counts, site.min_class_count)))
    if not len(tail):
        return SyntheticScans(twin_of=tail, labels=tail, pixels=np.zeros((0, 1, 1), np.uint8), quality=np.zeros(0))
    with seeded(draw_seed(rng)):
        gan = _Gan(site.classes).to(compute.device)
    classes, usable = (
        one_hot(labels, site.classes),
        np.flatnonzero((labels >= 0) & (counts[labels] >= site.min_class_count)),
    )
    chances = 1 / counts[labels[usable]]

    def noise(count: int) -> torch.Tensor:
        return compute.tensor(rng.standard_normal((count, _NOISE)))

    def loss(gan: _Gan, batch: Batch) -> torch.Tensor:
        return gan.loss(_resized(batch.images, _SIDE), noise(len(batch.scans)), batch.take(classes))

    scans = rng.choice(usable, steps * _BATCH, p=chances / chances.sum())
    fit(gan, site.images, scans, loss, Recipe(1, _BATCH, 1e-3, 0, site.settings.augment, momentum=0.5), compute, rng)
    pixels, quality = [], []
    with torch.inference_mode():
        for wanted in compute.tensor(classes[tail]).split(256):
            made = gan(noise(len(wanted)), wanted)
            quality.append(gan.discriminator(made, wanted).sigmoid().cpu().numpy())
            pixels.append((_resized(made, site.settings.image_size)[:, 0] * 255).round().byte().cpu().numpy())
    return SyntheticScans(
        twin_of=tail, labels=labels[tail], pixels=np.concatenate(pixels), quality=np.concatenate(quality)
    )
