"""RoFL (Yang et al., IEEE Intelligent Systems 2022): small losses, shared class centroids and pseudo-labels."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from scipy.special import log_softmax

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.patients import patients_by_class
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import adopt, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.class_means import class_means
from octfl.methods.common.schedules import require_rounds, share_of
from octfl.methods.common.vectors import blend, unit
from octfl.methods.common.withheld_labels import restore_labels, set_aside
from octfl.methods.settings import RoflSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, entropy

Centroids = dict[int, np.ndarray]
_DROPPED = "Its loss is among the site's largest, so its label is left out of this round."
_OVERRIDDEN = "It lies nearer another class's centroid, so it trains on the model's prediction in this round."


class CentroidRequest(Model):
    """A request to train, with the global centroids and this round's values of the schedules."""

    centroids: Centroids
    forget: float
    pseudo_labels: bool
    centroid_ramp: float


class CentroidReply(Record):
    """A trained model, and the centroids that moved."""

    update: Update
    centroids: Annotated[dict[int, Aggregate], Shape("features")]


class RoflState(State):
    """RoFL's state: the model and the global centroids."""

    centroids: Centroids = {}


def small_losses(losses: np.ndarray, forget: float) -> np.ndarray:
    """Select the scans with the smallest losses, dropping the share `forget`, and return their numbers."""
    return np.sort(np.argsort(losses, kind="stable")[: max(1, math.floor((1 - forget) * len(losses) + 1e-9))])


def confident_loss(logits: torch.Tensor, targets: torch.Tensor, weight: float) -> torch.Tensor:
    """Cross entropy, plus `weight` times the prediction's entropy."""
    return cross_entropy(logits, targets) + weight * entropy(logits)


def near_own_centroid(features: np.ndarray, labels: np.ndarray, centroids: Centroids) -> np.ndarray:
    """Mask, (N,), the scans whose nearest centroid is their label's, or whose class has no centroid."""
    known = np.array(list(centroids), dtype=np.int64)
    if not len(known):
        return np.ones(len(labels), dtype=bool)
    nearest = known[(features @ unit(np.stack(list(centroids.values()))).T).argmax(axis=1)]
    return (nearest == labels) | ~np.isin(labels, known)


def moved_centroid(centroid: np.ndarray | None, mean: np.ndarray) -> np.ndarray:
    """Move a centroid towards a mean of features: the more alike the two are, the further."""
    return mean if centroid is None else blend(centroid, mean, float(unit(centroid) @ unit(mean)) ** 2)


def merged_centroid(centroid: np.ndarray | None, reports: Sequence[np.ndarray]) -> np.ndarray:
    """Average the sites' centroids, each weighted by its cosine similarity to the global one."""
    likeness = np.zeros(1) if centroid is None else np.maximum(unit(np.stack(reports)) @ unit(centroid), 0)
    return np.average(reports, axis=0, weights=likeness if likeness.sum() >= 1e-8 else None)


def _follow(
    centroids: Centroids,
    steps: Sequence[tuple[Batch, torch.Tensor]],
    labels: np.ndarray,
    groups: np.ndarray,
    least: int,
) -> dict[int, Aggregate]:
    """Move each centroid whenever `least` patients of its class have trained, so that it never nears a single one."""
    moved: dict[int, Aggregate] = {}
    pools: dict[tuple[int, int], tuple[list[np.ndarray], set[int]]] = {}
    for batch, features in steps:
        rows, classes = features.cpu().numpy(), labels[batch.scans]
        for c in np.unique(classes).tolist():
            pool, patients = pools.setdefault((batch.epoch, c), ([], set()))
            pool.extend(rows[classes == c])
            patients.update(groups[batch.scans][classes == c].tolist())
            if len(patients) >= least:
                centroid = moved_centroid(moved[c].values if c in moved else centroids.get(c), np.mean(pool, axis=0))
                moved[c] = Aggregate(count=len(pool), values=centroid, patients=len(patients))
                del pools[batch.epoch, c]
    return moved


@Step
def train_guided(site: Site[RoflSettings], request: CentroidRequest) -> CentroidReply:
    """Choose this round's scans and targets with the model received, and train on them."""
    model, given, settings = site.model(request.weights), site.labels.given, site.settings
    features, logits = site.score(model)
    logs, labelled = log_softmax(logits, axis=1), np.flatnonzero(given != NO_LABEL)
    losses = -logs[np.arange(len(given)), given]
    own = class_means(features, given)
    centroids = request.centroids or {c: mean.values for c, mean in own.items()}
    near = near_own_centroid(features, given, centroids)
    kept, labels = labelled[small_losses(losses[labelled], request.forget)], np.full_like(given, NO_LABEL)
    labels[kept] = np.where(near | (not request.pseudo_labels), given, logits.argmax(axis=1))[kept]
    reasons = [_DROPPED if label == NO_LABEL else _OVERRIDDEN for label in labels]
    set_aside(site, Proposal(labels, reasons, {"loss": losses}, model_hash(request.weights)), np.exp(logs))

    targets, steps = site.labels.current, []
    anchors = site.compute.tensor(np.stack([centroids.get(c, features[0] * 0) for c in range(site.classes)]))
    pulls = settings.centroid_weight * request.centroid_ramp * (near & np.isin(given, list(centroids)))

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        features, logits = model.outputs(batch.images)
        steps.append((batch, features.detach()))
        apart = (features - anchors[batch.take(given)]).square().sum(dim=1)
        return confident_loss(logits, batch.take(targets), settings.entropy_weight) + batch.take(pulls) * apart

    update = trained(site, model, loss)
    enough = patients_by_class(given, site.groups, site.classes) >= site.min_class_count
    shared = request.centroids or {c: mean.values for c, mean in own.items() if enough[c]}
    return CentroidReply(update=update, centroids=_follow(shared, steps, given, site.groups, site.min_class_count))


class Rofl(Method[RoflSettings, RoflState]):
    """RoFL's rounds: train on the small-loss scans, then average models and class centroids."""

    settings_type = RoflSettings
    state_type = RoflState
    steps = (train_guided, restore_labels)

    @classmethod
    def loss_terms(cls, settings: RoflSettings) -> list[str]:
        return ["entropy"] + ["distance from the class centroid"] * bool(settings.centroid_weight)

    @classmethod
    def check(cls, settings: RoflSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "rofl needs one round before it uses pseudo-labels")

    def round(self, state: RoflState, t: int) -> None:
        warm = share_of(state.planned, 0.1)
        request = CentroidRequest(
            weights=state.weights,
            centroids=state.centroids,
            forget=self.settings.forget_rate * min(1, t / (max(2, warm) - 1)),
            pseudo_labels=t >= warm,
            centroid_ramp=min(1, t / warm),
        )
        replies = self.federation.ask_all(train_guided, request)
        adopt(self.federation, state, {site: reply.update for site, reply in replies.items()})
        for c in range(len(self.federation.classes)):
            if reports := [reply.centroids[c].values for reply in replies.values() if c in reply.centroids]:
                state.centroids[c] = merged_centroid(state.centroids.get(c), reports)

    def close(self, state: RoflState) -> None:
        self.federation.ask_all(restore_labels, Empty())
