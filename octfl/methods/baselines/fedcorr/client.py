"""FedCorr at a site: training with mixup, measuring the local intrinsic dimension (LID), and relabelling."""

from typing import Annotated

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import logsumexp, softmax

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.mixtures import high_group
from octfl.methods.settings import FedCorrSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, mixer, squared_drift

_LID_NEIGHBOURS = 20
_MAX_LID = 100
_LOSSES_KEY = "misfit"
_CORRECTIONS_KEY = "moved"


class TurnRequest(Model):
    """A request for a site's turn in Stage 1, with the latest estimate of its noise rate."""

    noise_rate: float


class TurnReply(Record):
    """A trained model, and the mean local intrinsic dimension of its predictions."""

    update: Update
    dimension: float


class NoiseEstimate(Record):
    """The estimated share of the site's labels that are wrong."""

    noise: float


class MixupReply(Record):
    """A trained model, and for each class whether the site holds enough patients of it."""

    update: Update
    holds: Annotated[Aggregate | None, Shape("classes")]


class RelabelRequest(Model):
    """A request to relabel after Stage 2. `learnt`, (C,), marks the classes that the model has trained on."""

    learnt: np.ndarray


class PerScan(Record):
    """One value for each scan, (N,), kept between rounds."""

    values: np.ndarray


def intrinsic_dimension(distances: np.ndarray) -> np.ndarray:
    """Estimate each scan's LID, (N,), from the sorted distances to its K nearest neighbours, (N, K)."""
    neighbours = distances.shape[1]
    log_ratios = np.log(np.maximum(distances, 1e-12) / (distances[:, -1:] + 1e-6))
    return -neighbours / np.minimum(-neighbours / _MAX_LID, log_ratios.sum(axis=1))


def _mean_intrinsic_dimension(probabilities: np.ndarray) -> float:
    neighbours = min(_LID_NEIGHBOURS, len(probabilities) - 1)
    ranks = list(range(2, neighbours + 2))  # rank 1 is the point itself
    distances, _ = KDTree(probabilities).query(probabilities, k=ranks)
    return intrinsic_dimension(distances).mean()


def probability_loss(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cross entropy, (N,), with probabilities in place of logits, as in the authors' code."""
    return logsumexp(probabilities, axis=1) - probabilities[np.arange(len(labels)), labels]


def relabel_candidates(losses: np.ndarray, share: float) -> tuple[float, np.ndarray]:
    """Return the share of scans in the high-loss group, and the indices of the worst `share` of that group."""
    is_high = high_group(losses)
    high_count = 0 if is_high is None else int(is_high.sum())
    worst_first = np.argsort(-losses, kind="stable")
    return high_count / max(len(losses), 1), worst_first[: int(share * high_count)]


def _train_with_mixup(site: Site[FedCorrSettings], model: Classifier, proximal_weight: float = 0) -> Update:
    targets = site.labels.targets()
    rng = site.rng("mixup")
    drift = squared_drift(model) if proximal_weight else None

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        share = rng.random()
        partners = site.compute.tensor(rng.permutation(len(batch.scans)))
        mix = mixer(share, partners)
        losses = cross_entropy(model(mix(batch.images)), mix(batch.take(targets)))
        if drift is None:
            return losses
        return losses + proximal_weight * (drift() + 1e-12).sqrt()

    return trained(site, model, loss)


def _relabel(site: Site[FedCorrSettings], request: Model, candidates: np.ndarray, reason: str) -> None:
    """Give the predicted class to those `candidates` whose prediction is confident. Earlier corrections stay."""
    given = site.labels.given
    _, logits = site.score(site.model(request.weights))
    probabilities = softmax(logits, axis=1)
    earlier = site.recall(_CORRECTIONS_KEY, PerScan)
    corrections = earlier.values.copy() if earlier else np.full_like(given, NO_LABEL)
    confident = candidates[probabilities[candidates].max(axis=1) > site.settings.threshold()]
    corrections[confident] = probabilities[confident].argmax(axis=1)
    labels = np.where((corrections != NO_LABEL) & (given != NO_LABEL), corrections, given)
    scores = {"confidence": probabilities[np.arange(len(labels)), labels]}
    site.labels.propose(Proposal(labels, reason, scores, model_hash(request.weights)))
    site.remember(_CORRECTIONS_KEY, PerScan(values=corrections))


@Step
def train_in_turn(site: Site[FedCorrSettings], request: TurnRequest) -> TurnReply:
    """Train in Stage 1, then store each scan's loss and report the LID under the trained model."""
    model = site.model(request.weights)
    update = _train_with_mixup(site, model, proximal_weight=site.settings.noise_pull * request.noise_rate)
    _, logits = site.score(model)
    probabilities = softmax(logits.astype(np.float64), axis=1)
    labels = site.labels.current
    losses = np.where(labels == NO_LABEL, np.nan, probability_loss(probabilities, labels))
    site.remember(_LOSSES_KEY, PerScan(values=losses))
    return TurnReply(update=update, dimension=_mean_intrinsic_dimension(probabilities[~site.labels.excluded]))


@Step
def relabel_worst(site: Site[FedCorrSettings], request: Model) -> NoiseEstimate:
    """Estimate a noisy site's noise rate in Stage 1, and relabel its scans with the largest losses."""
    losses = site.recall(_LOSSES_KEY, PerScan)
    assert losses, "only a site that has had its turn is judged"
    labelled = np.flatnonzero(np.isfinite(losses.values))
    noise_rate, worst = relabel_candidates(losses.values[labelled], site.settings.relabel_share)
    reason = "Stage 1: its loss is among the site's largest, and the model's prediction is confident."
    _relabel(site, request, labelled[worst], reason)
    return NoiseEstimate(noise=noise_rate)


@Step
def train_mixing(site: Site[FedCorrSettings], request: Model) -> MixupReply:
    """Train with mixup, in Stages 2 and 3."""
    update = _train_with_mixup(site, site.model(request.weights))
    holds_class = site.class_patients() >= site.min_class_count
    return MixupReply(update=update, holds=Aggregate(count=update.scans, values=holds_class))


@Step
def relabel_all(site: Site[FedCorrSettings], request: RelabelRequest) -> Empty:
    """Relabel a noisy site's scans after Stage 2, except those of a class that the model has not learnt."""
    labelled = site.labelled()
    of_learnt_class = request.learnt[site.labels.current[labelled]]
    reason = "After Stage 2: the model trained at the clean sites predicts this class with confidence."
    _relabel(site, request, labelled[of_learnt_class], reason)
    return Empty()
