"""CAFedCL at a site: its losses, its confidence in each class, and its steps."""

from typing import Annotated, cast

import numpy as np
import torch
from scipy.special import softmax
from torch.nn import functional

from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, Shape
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

TEMPERATURE = 0.1
PROTOTYPES = "head.prototypes"
"""The tensor that holds the global unit prototypes, divided by `TEMPERATURE`."""

_SYNTHETIC_DISCOUNT = 0.5  # a synthetic scan of perfect quality counts as this many real ones
_SYNTHETIC_KEY = "synthetic"


class PrototypeRequest(Model):
    """A request to train. The weights hold the global prototypes.

    Attributes:
        alignment_weights: Shape (C,). The trust in each global prototype, times the round's ramp.
    """

    alignment_weights: np.ndarray
    is_first_round: bool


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


def class_confidence(
    count: float, uncertainty: float, settings: CafedclSettings, synthetic_count: int = 0, quality: float = 0
) -> float:
    """A site's confidence in a class. It grows with real and synthetic scans, and falls with the uncertainty."""
    effective_count = count + _SYNTHETIC_DISCOUNT * quality * min(synthetic_count, count)
    from_count = effective_count / (effective_count + settings.half_confidence)
    return from_count * float(np.exp(-settings.uncertainty_weight * uncertainty))


def smoothed_log_prior(counts: np.ndarray) -> np.ndarray:
    """The log class shares, (C,), with one scan added to each class."""
    return np.log((counts + 1) / (counts.sum() + len(counts)))


def prototype_regularisers(
    embeddings: torch.Tensor,
    labels: torch.Tensor,
    global_prototypes: torch.Tensor,
    alignment_weights: torch.Tensor,
    margin: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The alignment loss and the margin loss of a batch of unit embeddings.

    A class with at least two scans in the batch has a local prototype. For any other, the global one stands in.
    """
    classes = torch.arange(len(global_prototypes), device=labels.device)
    members = (labels == classes[:, None]).float()
    is_local = members.sum(dim=1) >= 2
    local_prototypes = functional.normalize(dots(members, embeddings.T), dim=1)
    prototypes = torch.where(is_local[:, None], local_prototypes, global_prototypes)

    cosine_distances = 1 - (prototypes * global_prototypes).sum(dim=1)
    alignment_loss = (is_local * alignment_weights * cosine_distances).sum() / is_local.sum().clamp(min=1)

    pairs = (is_local[:, None] | is_local).triu(diagonal=1)
    distances = ((prototypes[:, None] - prototypes).square().sum(dim=2) + 1e-8).sqrt()
    shortfalls = (margin - distances).clamp(min=0)
    margin_loss = (pairs * shortfalls.square()).sum() / pairs.sum().clamp(min=1)
    return alignment_loss, margin_loss


def _embed(model: Classifier, images: torch.Tensor) -> torch.Tensor:
    return cast(PrototypeHead, model.head).embed(model.features(images))


def _embed_all_scans(site: Site[CafedclSettings], model: Classifier) -> np.ndarray:
    model.eval()
    with site.compute.autocast():
        return apply(lambda images: _embed(model, images), site.images, site.compute).astype(np.float64)


def _class_uncertainties(site: Site[CafedclSettings], embeddings: np.ndarray, request: Model) -> dict[int, float]:
    """For each class, one minus the mean probability that the global prototypes give to its scans' label."""
    probabilities = softmax(embeddings @ request.weights[PROTOTYPES].T, axis=1)
    means = class_means(probabilities, site.labels.current)
    return {label: 1 - mean.values[label] for label, mean in means.items()}


def _still_valid(synthetic: SyntheticScans, labels: np.ndarray) -> np.ndarray:
    """A mask, (M,), of the synthetic scans whose real twin still has the label that they were generated for."""
    return labels[synthetic.twin_of] == synthetic.labels


def _local_prototypes(
    site: Site[CafedclSettings], embeddings: np.ndarray, uncertainties: dict[int, float]
) -> dict[int, Prototype]:
    labels = site.labels.current
    synthetic = site.recall(_SYNTHETIC_KEY, SyntheticScans)
    prototypes = {}
    for label, mean in class_means(embeddings, labels).items():
        qualities = np.zeros(0)
        if synthetic:
            qualities = synthetic.quality[_still_valid(synthetic, labels) & (synthetic.labels == label)]
        quality = qualities.mean() if len(qualities) else 0
        uncertainty = uncertainties.get(label, 0)
        prototypes[label] = Prototype(
            count=mean.count,
            direction=Aggregate(count=mean.count, values=unit(mean.values)),
            confidence=class_confidence(mean.count, uncertainty, site.settings, len(qualities), quality),
            synthetic=len(qualities),
        )
    return prototypes


def _synthetic_twins(site: Site[CafedclSettings]) -> tuple[np.ndarray, np.ndarray]:
    """Return each scan's index among the synthetic images, or -1, and those images. They are generated once."""
    twin_index = np.full(len(site.images), -1)
    if not site.settings.tail_augmentation:
        return twin_index, np.zeros(0)
    synthetic = site.recall(_SYNTHETIC_KEY, SyntheticScans)
    if synthetic is None:
        synthetic = synthesise(site, site.settings.generator_steps)
        site.remember(_SYNTHETIC_KEY, synthetic)
    valid = np.flatnonzero(_still_valid(synthetic, site.labels.current))
    twin_index[synthetic.twin_of[valid]] = valid
    return twin_index, synthetic.pixels


@Step
def train_to_prototypes(site: Site[CafedclSettings], request: PrototypeRequest) -> Prototypes:
    """Measure each class's uncertainty with the model received, train, and report the site's prototypes."""
    settings = site.settings
    compute = site.compute
    labels = site.labels.current
    model = site.model(request.weights, head=PrototypeHead)
    uncertainties = {}
    if not request.is_first_round:
        uncertainties = _class_uncertainties(site, _embed_all_scans(site, model), request)
    twin_index, synthetic_pixels = _synthetic_twins(site)
    counts = site.class_counts() + np.bincount(labels[twin_index >= 0], minlength=site.classes)
    offset = compute.tensor(smoothed_log_prior(counts))
    alignment_weights = compute.tensor(request.alignment_weights)
    global_prototypes = compute.tensor(request.weights[PROTOTYPES] * TEMPERATURE)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        images = batch.plain
        with_twin = batch.scans[twin_index[batch.scans] >= 0]
        if len(with_twin):
            images = torch.cat([images, compute.images(synthetic_pixels[twin_index[with_twin]])])
        targets = compute.tensor(labels[np.concatenate([batch.scans, with_twin])])
        embeddings = _embed(model, batch.augment(images))
        alignment_loss, margin_loss = prototype_regularisers(
            embeddings, targets, global_prototypes, alignment_weights, settings.margin
        )
        supervised = cross_entropy(dots(embeddings, global_prototypes) / TEMPERATURE + offset, targets)
        return supervised + settings.alignment_weight * alignment_loss + settings.margin_weight * margin_loss

    update = trained(site, model, loss)
    return Prototypes(update=update, by_class=_local_prototypes(site, _embed_all_scans(site, model), uncertainties))


@Step
def report_prototypes(site: Site[CafedclSettings], request: Model) -> Prototypes:
    """Report the site's prototypes under the final weights, in the closing round."""
    embeddings = _embed_all_scans(site, site.model(request.weights, head=PrototypeHead))
    uncertainties = _class_uncertainties(site, embeddings, request)
    return Prototypes(by_class=_local_prototypes(site, embeddings, uncertainties))
