"""FedCorr at a site: its measures and steps."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import logsumexp, softmax

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.mixtures import split
from octfl.methods.settings import FedCorrSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, mixer, squared_drift

_NEIGHBOURS, _MOST_DIMENSIONS = 20, 100
_LOSSES = "misfit"  # the key in saved rounds


class TurnRequest(Model):
    """A request for a site's turn in Stage 1, with the latest estimate of its noise."""

    noise: float


class TurnReply(Record):
    """A trained model, and the mean local intrinsic dimension of its predictions."""

    update: Update
    dimension: float


class NoiseEstimate(Record):
    """The share of the site's labels that look wrong."""

    noise: float


class MixupReply(Record):
    """A trained model, and for each class whether the site holds enough patients of it."""

    update: Update
    holds: Annotated[Aggregate | None, Shape("classes")]


class RelabelRequest(Model):
    """A request to relabel after Stage 2. `learnt`, (C,), marks the classes that the model has had scans of."""

    learnt: np.ndarray


class PerScan(Record):
    """One value for each scan, (N,), kept between rounds."""

    values: np.ndarray


def intrinsic_dimension(distances: np.ndarray) -> np.ndarray:
    """Each scan's local intrinsic dimension, (N,), from its distances to the K nearest, (N, K), in order."""
    count = distances.shape[1]
    logs = np.log(np.maximum(distances, 1e-12) / (distances[:, -1:] + 1e-6)).sum(axis=1)
    return -count / np.minimum(-count / _MOST_DIMENSIONS, logs)


def probability_loss(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cross entropy, (N,), with probabilities in place of logits, as in the authors' code."""
    return logsumexp(probabilities, axis=1) - probabilities[np.arange(len(labels)), labels]


def candidates(scores: np.ndarray, share: float) -> tuple[float, np.ndarray]:
    """The share of scans in the high group, and the numbers of the worst `share` of those."""
    high = split(scores)
    count = 0 if high is None else int(high.sum())
    return count / max(len(scores), 1), np.argsort(-scores, kind="stable")[: int(share * count)]


def _train(site: Site[FedCorrSettings], model: Classifier, extra: Callable[[], torch.Tensor | float]) -> Update:
    targets, rng = site.labels.targets(), site.rng("mixup")

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        mix = mixer(rng.random(), site.compute.tensor(rng.permutation(len(batch.scans))))
        return cross_entropy(model(mix(batch.images)), mix(batch.take(targets))) + extra()

    return trained(site, model, loss)


def _relabel(site: Site[FedCorrSettings], request: Model, scans: np.ndarray, reason: str) -> None:
    """Relabel those of `scans` that the model is sure of. Earlier edits stay."""
    probabilities, given = softmax(site.score(site.model(request.weights))[1], axis=1), site.labels.given
    earlier = site.recall("moved", PerScan)
    moved = earlier.values.copy() if earlier else np.full_like(given, NO_LABEL)
    sure = scans[probabilities[scans].max(axis=1) > site.settings.threshold()]
    moved[sure] = probabilities[sure].argmax(axis=1)
    labels = np.where((moved != NO_LABEL) & (given != NO_LABEL), moved, given)
    scores = {"confidence": probabilities[np.arange(len(labels)), labels]}
    site.labels.propose(Proposal(labels, reason, scores, model_hash(request.weights)))
    site.remember("moved", PerScan(values=moved))


@Step
def train_in_turn(site: Site[FedCorrSettings], request: TurnRequest) -> TurnReply:
    """Train in Stage 1, then measure every scan under the model just trained."""
    model, pull = site.model(request.weights), site.settings.noise_pull * request.noise
    drift = squared_drift(model)
    update = _train(site, model, lambda: pull and pull * (drift() + 1e-12).sqrt())
    probabilities = softmax(site.score(model)[1].astype(np.float64), axis=1)
    labels = site.labels.current
    losses = np.where(labels == NO_LABEL, np.nan, probability_loss(probabilities, labels))
    site.remember(_LOSSES, PerScan(values=losses))
    probabilities = probabilities[~site.labels.excluded]
    nearest = list(range(2, min(_NEIGHBOURS, len(probabilities) - 1) + 2))
    distances = KDTree(probabilities).query(probabilities, k=nearest)[0]
    return TurnReply(update=update, dimension=intrinsic_dimension(distances).mean())


@Step
def relabel_worst(site: Site[FedCorrSettings], request: Model) -> NoiseEstimate:
    """Estimate a noisy site's noise in Stage 1, and relabel its worst scans."""
    scores = site.recall(_LOSSES, PerScan)
    assert scores, "only a site that has had its turn is judged"
    scans = np.flatnonzero(np.isfinite(scores.values))
    noise, worst = candidates(scores.values[scans], site.settings.relabel_share)
    _relabel(site, request, scans[worst], "Stage 1: its loss is among the site's largest, and the model is sure of it.")
    return NoiseEstimate(noise=noise)


@Step
def train_mixing(site: Site[FedCorrSettings], request: Model) -> MixupReply:
    """Train with mixup, in Stages 2 and 3."""
    update, patients = _train(site, site.model(request.weights), lambda: 0.0), site.class_patients()
    return MixupReply(update=update, holds=Aggregate(count=update.scans, values=patients >= site.min_class_count))


@Step
def relabel_all(site: Site[FedCorrSettings], request: RelabelRequest) -> Empty:
    """Relabel a noisy site's scans after Stage 2, except those of a class that the model has not learnt."""
    scans = site.labelled()
    reason = "After Stage 2: the model trained at the clean sites is sure of its class."
    _relabel(site, request, scans[request.learnt[site.labels.current[scans]]], reason)
    return Empty()
