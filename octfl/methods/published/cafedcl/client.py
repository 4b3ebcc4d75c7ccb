"""CAFedCL at a site: its losses, its confidence and its steps."""

from typing import Annotated, cast

import numpy as np
import torch
from scipy.special import softmax
from torch.nn import functional

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.class_means import class_means
from octfl.methods.common.vectors import unit
from octfl.methods.published.cafedcl.generator import SyntheticScans, synthesise
from octfl.methods.settings import CafedclSettings
from octfl.models.backbones import Classifier
from octfl.models.heads import PrototypeHead
from octfl.training.loop import Batch, apply
from octfl.training.losses import cross_entropy, dots

TEMPERATURE, _SYNTHETIC_WORTH = 0.1, 0.5


class PrototypeRequest(Model):
    """A request to train. Its weights hold the prototypes; `pull`, (C,), is the trust in each times the ramp."""

    pull: np.ndarray
    first: bool


class Prototype(Record):
    """A site's unit prototype of one class, its confidence in it, and how many synthetic scans it trains on."""

    count: float
    direction: Aggregate
    confidence: float
    synthetic: int


class Prototypes(Record):
    """A site's prototypes by class, with its trained model except in the closing round."""

    by_class: Annotated[dict[int, Prototype], Shape("embedding")]
    update: Update | None = None


def confidence(count: float, uncertainty: float, settings: CafedclSettings, made: int = 0, quality: float = 0) -> float:
    """The confidence in a class. It grows with the scans, less with `made` synthetic ones, and falls with errors."""
    worth = count + _SYNTHETIC_WORTH * quality * min(made, count)
    return worth / (worth + settings.half_confidence) * float(np.exp(-settings.uncertainty_weight * uncertainty))


def smoothed_log_prior(counts: np.ndarray) -> np.ndarray:
    """The log class shares, (C,), with one scan added to each class."""
    return np.log((counts + 1) / (counts.sum() + len(counts)))


def regularisers(
    units: torch.Tensor, labels: torch.Tensor, shared: torch.Tensor, pull: torch.Tensor, margin: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The alignment and the margin terms of a batch. Classes with at least two rows have a prototype of their own."""
    members = (labels == torch.arange(len(shared), device=labels.device)[:, None]).float()
    own = members.sum(dim=1) >= 2
    points = torch.where(own[:, None], functional.normalize(dots(members, units.T), dim=1), shared)
    alignment = (own * pull * (1 - (points * shared).sum(dim=1))).sum() / own.sum().clamp(min=1)
    pairs = (own[:, None] | own).triu(diagonal=1)
    shortfall = (margin - ((points[:, None] - points).square().sum(dim=2) + 1e-8).sqrt()).clamp(min=0)
    return alignment, (pairs * shortfall.square()).sum() / pairs.sum().clamp(min=1)


def _embed(model: Classifier, images: torch.Tensor) -> torch.Tensor:
    return cast(PrototypeHead, model.head).embed(model.features(images))


def _embeddings(site: Site[CafedclSettings], model: Classifier) -> np.ndarray:
    model.eval()
    with site.compute.autocast():
        return apply(lambda images: _embed(model, images), site.images, site.compute).astype(np.float64)


def _uncertainties(site: Site[CafedclSettings], units: np.ndarray, request: Model) -> dict[int, float]:
    predicted = softmax(units @ request.weights["head.prototypes"].T, axis=1)
    return {c: 1 - mean.values[c] for c, mean in class_means(predicted, site.labels.current).items()}


def _prototypes(
    site: Site[CafedclSettings], units: np.ndarray, uncertainties: dict[int, float]
) -> dict[int, Prototype]:
    synthetic, labels, found = site.recall("synthetic", SyntheticScans), site.labels.current, {}
    for c, mean in class_means(units, labels).items():
        quality = (
            synthetic.quality[(synthetic.labels == c) & (labels[synthetic.twin_of] == c)] if synthetic else np.zeros(0)
        )
        found[c] = Prototype(
            count=mean.count,
            direction=Aggregate(count=mean.count, values=unit(mean.values)),
            confidence=confidence(
                mean.count, uncertainties.get(c, 0), site.settings, len(quality), quality.mean() if len(quality) else 0
            ),
            synthetic=len(quality),
        )
    return found


def _twins(site: Site[CafedclSettings]) -> tuple[np.ndarray, np.ndarray]:
    """Each scan's row among the synthetic pixels, or -1, and those pixels. A change of label drops the row."""
    rows, labels = np.full(len(site.images), -1), site.labels.current
    if not site.settings.tail_augmentation:
        return rows, np.zeros(0)
    synthetic = site.recall("synthetic", SyntheticScans)
    if synthetic is None:
        site.remember("synthetic", synthetic := synthesise(site, site.settings.generator_steps))
    valid = np.flatnonzero(labels[synthetic.twin_of] == synthetic.labels)
    rows[synthetic.twin_of[valid]] = valid
    return rows, synthetic.pixels


@Step
def train_to_prototypes(site: Site[CafedclSettings], request: PrototypeRequest) -> Prototypes:
    """Measure uncertainty with the model received, train, and report the classes."""
    model, labels, settings, compute = site.model(request.weights), site.labels.current, site.settings, site.compute
    uncertainties = {} if request.first else _uncertainties(site, _embeddings(site, model), request)
    twins, pixels = _twins(site)
    counts = site.class_counts() + np.bincount(labels[twins >= 0], minlength=site.classes)
    offset, pull = compute.tensor(smoothed_log_prior(counts)), compute.tensor(request.pull)
    shared = compute.tensor(request.weights["head.prototypes"] * TEMPERATURE)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        images, doubled = batch.plain, batch.scans[twins[batch.scans] >= 0]
        if len(doubled):
            images = torch.cat([images, compute.images(pixels[twins[doubled]])])
        units, classes = _embed(model, batch.augment(images)), compute.tensor(labels[np.r_[batch.scans, doubled]])
        alignment, crowding = regularisers(units, classes, shared, pull, settings.margin)
        fitted = cross_entropy(dots(units, shared) / TEMPERATURE + offset, classes)
        return fitted + settings.alignment_weight * alignment + settings.margin_weight * crowding

    update = trained(site, model, loss)
    return Prototypes(update=update, by_class=_prototypes(site, _embeddings(site, model), uncertainties))


@Step
def report_prototypes(site: Site[CafedclSettings], request: Model) -> Prototypes:
    """Report the classes under the final weights, in the closing round."""
    units = _embeddings(site, site.model(request.weights))
    return Prototypes(by_class=_prototypes(site, units, _uncertainties(site, units, request)))
