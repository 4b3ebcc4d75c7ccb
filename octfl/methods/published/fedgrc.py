"""FedGRC (Lin et al., 2026), reconstructed: each class's features have one direction and one norm at every site.

Its Mahalanobis and personal heads are in `federation.personalization`, since any method can end with them.
"""

import math
from typing import Annotated

import numpy as np
import torch
from torch.nn import functional

from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import adopt, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.class_means import class_means, pooled_means
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.vectors import blend, unit
from octfl.methods.common.views import strong_view
from octfl.methods.settings import FedGrcSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import contrastive, cross_entropy, dots

_TEMPERATURE = 0.1
_MIN_NORM = 1e-3
_UPDATE_SHARE = 0.5


class ClassReferences(Record):
    """The geometry that all sites share.

    Attributes:
        directions: Shape (C, D). Each class's unit direction.
        lengths: Shape (C, L). Each class's log feature norm at each of the backbone's last L stages.
        seen: Shape (C,). Whether any site has reported the class. If not, its rows are zeros.
    """

    directions: np.ndarray
    lengths: np.ndarray
    seen: np.ndarray

    def updated(self, directions: dict[int, np.ndarray], lengths: dict[int, np.ndarray]) -> "ClassReferences":
        """Move the references halfway to what the sites reported, or all the way for a class's first report."""
        new = self.model_copy(deep=True)
        for label in directions.keys() & lengths.keys():
            share = _UPDATE_SHARE if self.seen[label] else 1
            new.directions[label] = unit(blend(self.directions[label], unit(directions[label]), share))
            new.lengths[label] = blend(self.lengths[label], lengths[label], share)
            new.seen[label] = True
        return new


class ConsensusRequest(Model):
    """A request to train against the references. `ramp` weights the terms that use them."""

    references: ClassReferences
    ramp: float


class ConsensusReply(Record):
    """A trained model, and each class's mean direction and mean log norms."""

    update: Update
    directions: Annotated[dict[int, Aggregate], Shape("features")]
    lengths: Annotated[dict[int, Aggregate], Shape("stages")]


class FedGrcState(State):
    """FedGRC's state: the model and the class references."""

    references: ClassReferences


def direction_loss(unit_features: torch.Tensor, labels: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """Cross entropy over the cosine similarities to the class directions."""
    return cross_entropy(dots(unit_features, directions) / _TEMPERATURE, labels)


def length_loss(norms: torch.Tensor, references: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """The squared error of log `norms` against `references`, (B, L). Unseen classes and collapsed features add 0."""
    is_counted = (norms >= _MIN_NORM) & seen[:, None]
    errors = (norms + 1e-6).log() - references
    return (errors.square() * is_counted).mean(dim=1)


@Step
def train_in_consensus(site: Site[FedGrcSettings], request: ConsensusRequest) -> ConsensusReply:
    """Train on two views of each scan, and report each class's mean direction and log norms."""
    settings = site.settings
    labels = site.labels.current
    model = site.model(request.weights)
    directions = site.compute.tensor(request.references.directions)
    lengths = site.compute.tensor(request.references.lengths)
    seen = site.compute.tensor(request.references.seen)
    augment_strongly = strong_view(site, "view")
    batch_log_norms = []

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        stages = model.pooled(torch.cat([batch.images, augment_strongly(batch.plain)]))
        targets = batch.take(labels).repeat(2)
        unit_features = functional.normalize(stages[-1], dim=1)
        norms = torch.stack([stage.norm(dim=1) for stage in stages], dim=1)
        log_norms_by_view = (norms.detach() + 1e-6).log().unflatten(0, (2, -1))
        batch_log_norms.append((batch.scans, log_norms_by_view.mean(dim=0)))
        contrast = contrastive(unit_features, targets, _TEMPERATURE)
        angular = contrast + request.ramp * direction_loss(unit_features, targets, directions)
        radial = request.ramp * length_loss(norms, lengths[targets], seen[targets])
        supervised = cross_entropy(model.head(stages[-1]).float(), targets)
        return supervised + settings.direction_weight * angular + settings.length_weight * radial

    update = trained(site, model, loss)
    mean_log_norms = np.zeros((len(labels), lengths.shape[1]))
    for scans, log_norms in batch_log_norms:
        mean_log_norms[scans] += log_norms.cpu().numpy() / settings.local_epochs
    features, _ = site.score(model)
    return ConsensusReply(
        update=update, directions=class_means(unit(features), labels), lengths=class_means(mean_log_norms, labels)
    )


class FedGrc(HeadFirst[FedGrcSettings, FedGrcState]):
    """FedGRC's rounds: train against the class references, then average models and references."""

    settings_type = FedGrcSettings
    state_type = FedGrcState
    steps = (*HeadFirst.steps, train_in_consensus)

    @classmethod
    def loss_terms(cls, settings: FedGrcSettings) -> list[str]:
        return ["supervised contrast of two views", "shared class directions", "shared feature lengths"]

    def first_state(self) -> FedGrcState:
        sizes = self.settings.dimensions()
        references = ClassReferences(
            directions=np.zeros((sizes["classes"], sizes["features"])),
            lengths=np.zeros((sizes["classes"], sizes["stages"])),
            seen=np.zeros(sizes["classes"], dtype=bool),
        )
        return FedGrcState(references=references)

    def round(self, state: FedGrcState, t: int) -> None:
        ramp = min(1, (t + 1) / math.ceil(state.planned / 4)) if t > 0 else 0  # the first round has no references
        request = ConsensusRequest(weights=state.weights, references=state.references, ramp=ramp)
        replies = self.federation.ask_all(train_in_consensus, request)
        adopt(self.federation, state, {site: reply.update for site, reply in replies.items()})
        state.references = state.references.updated(
            pooled_means(reply.directions for reply in replies.values()),
            pooled_means(reply.lengths for reply in replies.values()),
        )
