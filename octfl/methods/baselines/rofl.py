"""RoFL (Yang et al., IEEE Intelligent Systems 2022): small-loss selection, shared class centroids and pseudo-labels."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from scipy.special import log_softmax

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.patients import patients_by_class
from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import adopt, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.class_means import class_means
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.schedules import require_rounds, share_of_rounds
from octfl.methods.common.vectors import blend, unit
from octfl.methods.common.withheld_labels import propose_for_round, restore_labels
from octfl.methods.settings import RoflSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, entropy

Centroids = dict[int, np.ndarray]
_WITHHELD = "Its loss is among the site's largest, so its label is left out of this round."
_PSEUDO_LABELLED = "It lies nearer another class's centroid, so it trains on the model's prediction in this round."


class CentroidRequest(Model):
    """A request to train, with the global centroids and this round's values of the schedules."""

    centroids: Centroids
    forget_rate: float
    use_pseudo_labels: bool
    centroid_ramp: float


class CentroidReply(Record):
    """A trained model, and the centroids that training has updated."""

    update: Update
    centroids: Annotated[dict[int, Aggregate], Shape("features")]


class RoflState(State):
    """RoFL's state: the model and the global centroids."""

    centroids: Centroids = {}


def select_small_losses(losses: np.ndarray, forget_rate: float) -> np.ndarray:
    """The sorted indices of the scans that remain when the share `forget_rate` with the largest losses is dropped."""
    kept_count = max(1, math.floor((1 - forget_rate) * len(losses) + 1e-9))
    return np.sort(np.argsort(losses, kind="stable")[:kept_count])


def entropy_regularised_loss(logits: torch.Tensor, targets: torch.Tensor, weight: float) -> torch.Tensor:
    """Cross entropy, plus `weight` times the prediction's entropy."""
    return cross_entropy(logits, targets) + weight * entropy(logits)


def near_own_centroid(features: np.ndarray, labels: np.ndarray, centroids: Centroids) -> np.ndarray:
    """A mask, (N,), of the scans whose nearest centroid is their label's, or whose class has no centroid."""
    if not centroids:
        return np.ones(len(labels), dtype=bool)
    classes = np.array(list(centroids), dtype=np.int64)
    similarities = features @ unit(np.stack(list(centroids.values()))).T
    nearest = classes[similarities.argmax(axis=1)]
    return (nearest == labels) | ~np.isin(labels, classes)


def update_centroid(centroid: np.ndarray | None, mean: np.ndarray) -> np.ndarray:
    """Move a centroid towards a mean of features, by the square of their cosine similarity."""
    if centroid is None:
        return mean
    similarity = float(unit(centroid) @ unit(mean))
    return blend(centroid, mean, similarity**2)


def merge_centroids(global_centroid: np.ndarray | None, site_centroids: Sequence[np.ndarray]) -> np.ndarray:
    """Average the sites' centroids, weighted by their cosine similarity to the global one if any is positive."""
    if global_centroid is not None:
        similarities = np.maximum(unit(np.stack(site_centroids)) @ unit(global_centroid), 0)
        if similarities.sum() >= 1e-8:
            return np.average(site_centroids, axis=0, weights=similarities)
    return np.average(site_centroids, axis=0)


def _local_centroids(
    site: Site[RoflSettings], start: Centroids, batch_features: Sequence[tuple[Batch, torch.Tensor]]
) -> dict[int, Aggregate]:
    """Replay the round's batches to update the centroids.

    A centroid moves only once the features of `min_class_count` patients have gathered within an epoch, so that it
    never comes close to one patient's features.
    """
    updated: dict[int, Aggregate] = {}
    pending_features: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
    pending_patients: dict[tuple[int, int], set[int]] = defaultdict(set)
    for batch, tensor in batch_features:
        features = tensor.cpu().numpy()
        labels = site.labels.given[batch.scans]
        patients = site.groups[batch.scans]
        for label in np.unique(labels).tolist():
            key = (batch.epoch, label)
            pending_features[key].extend(features[labels == label])
            pending_patients[key].update(patients[labels == label].tolist())
            if len(pending_patients[key]) < site.min_class_count:
                continue
            gathered = pending_features.pop(key)
            previous = updated[label].values if label in updated else start.get(label)
            updated[label] = Aggregate(
                count=len(gathered),
                values=update_centroid(previous, np.mean(gathered, axis=0)),
                patients=len(pending_patients.pop(key)),
            )
    return updated


def _propose_selection(
    site: Site[RoflSettings], request: CentroidRequest, logits: np.ndarray, near_centroid: np.ndarray
) -> None:
    """Withhold the labels with the largest losses, and pseudo-label the other scans that are far from their class."""
    given = site.labels.given
    log_probabilities = log_softmax(logits, axis=1)
    losses = -log_probabilities[np.arange(len(given)), given]
    if site.settings.forget_by_class:
        pools = [np.flatnonzero(given == label) for label in range(site.classes)]
    else:
        pools = [np.flatnonzero(given != NO_LABEL)]
    kept = np.concatenate([pool[select_small_losses(losses[pool], request.forget_rate)] for pool in pools])
    targets = np.where(near_centroid, given, logits.argmax(axis=1)) if request.use_pseudo_labels else given
    labels = np.full_like(given, NO_LABEL)
    labels[kept] = targets[kept]
    reasons = [_WITHHELD if label == NO_LABEL else _PSEUDO_LABELLED for label in labels]
    proposal = Proposal(labels, reasons, {"loss": losses}, model_hash(request.weights))
    propose_for_round(site, proposal, np.exp(log_probabilities))


@Step
def train_guided(site: Site[RoflSettings], request: CentroidRequest) -> CentroidReply:
    """Choose this round's scans and targets with the model received, and train on them."""
    settings = site.settings
    given = site.labels.given
    model = site.model(request.weights)
    features, logits = site.score(model)
    own_centroids = {label: mean.values for label, mean in class_means(features, given).items()}
    centroids = request.centroids or own_centroids
    near_centroid = near_own_centroid(features, given, centroids)
    _propose_selection(site, request, logits, near_centroid)

    targets = site.labels.current
    no_centroid = np.zeros_like(features[0])
    centroid_rows = site.compute.tensor(np.stack([centroids.get(label, no_centroid) for label in range(site.classes)]))
    is_pulled = near_centroid & np.isin(given, list(centroids))
    pull_weights = settings.centroid_weight * request.centroid_ramp * is_pulled
    batch_features = []

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        features, logits = model.outputs(batch.images)
        batch_features.append((batch, features.detach()))
        squared_distances = (features - centroid_rows[batch.take(given)]).square().sum(dim=1)
        supervised = entropy_regularised_loss(logits, batch.take(targets), settings.entropy_weight)
        return supervised + batch.take(pull_weights) * squared_distances

    update = trained(site, model, loss)
    has_enough_patients = patients_by_class(given, site.groups, site.classes) >= site.min_class_count
    start = request.centroids or {label: mean for label, mean in own_centroids.items() if has_enough_patients[label]}
    return CentroidReply(update=update, centroids=_local_centroids(site, start, batch_features))


class Rofl(HeadFirst[RoflSettings, RoflState]):
    """RoFL's rounds: train on the small-loss scans, then average models and class centroids."""

    settings_type = RoflSettings
    state_type = RoflState
    steps = (*HeadFirst.steps, train_guided, restore_labels)

    @classmethod
    def loss_terms(cls, settings: RoflSettings) -> list[str]:
        return ["entropy", "distance from the class centroid"] if settings.centroid_weight else ["entropy"]

    @classmethod
    def check(cls, settings: RoflSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "rofl needs one round before it uses pseudo-labels")

    def round(self, state: RoflState, t: int) -> None:
        warm_up_rounds = min(share_of_rounds(state.planned, self.settings.warm_up_share), state.planned - 1)
        forget_ramp = min(1, t / (max(2, warm_up_rounds) - 1))
        request = CentroidRequest(
            weights=state.weights,
            centroids=state.centroids,
            forget_rate=self.settings.forget_rate * forget_ramp,
            use_pseudo_labels=t >= warm_up_rounds,
            centroid_ramp=min(1, t / warm_up_rounds),
        )
        replies = self.federation.ask_all(train_guided, request)
        adopt(self.federation, state, {site: reply.update for site, reply in replies.items()})
        for label in range(len(self.federation.classes)):
            site_centroids = [reply.centroids[label].values for reply in replies.values() if label in reply.centroids]
            if site_centroids:
                state.centroids[label] = merge_centroids(state.centroids.get(label), site_centroids)

    def close(self, state: RoflState) -> None:
        self.federation.ask_all(restore_labels, Empty())
