"""FedGRC (Lin et al., 2026), reconstructed: each class has one direction and one length at every site.

Its heads are in `federation.personalization`, since any method can end with them.
"""

import math
from typing import Annotated

import numpy as np
import torch
from torch.nn import functional

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import adopt, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.class_means import class_means, pooled_means
from octfl.methods.common.vectors import blend, unit
from octfl.methods.common.views import two_views
from octfl.methods.settings import FedGrcSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import contrastive, cross_entropy, dots

_TEMPERATURE, _SHORTEST, _MOMENTUM = 0.1, 1e-3, 0.5


class ClassReferences(Record):
    """The classes' shared directions, (C, D), log lengths by stage, (C, L), and a mask of those reported, (C,)."""

    directions: np.ndarray
    lengths: np.ndarray
    seen: np.ndarray

    def updated(self, directions: dict[int, np.ndarray], lengths: dict[int, np.ndarray]) -> "ClassReferences":
        """Move the references halfway to what the sites reported, or all the way for a class's first report."""
        new = self.model_copy(deep=True)
        for c in directions.keys() & lengths.keys():
            share = _MOMENTUM if self.seen[c] else 1
            new.directions[c] = unit(blend(self.directions[c], unit(directions[c]), share))
            new.lengths[c], new.seen[c] = blend(self.lengths[c], lengths[c], share), True
        return new


class ConsensusRequest(Model):
    """A request to train against the references. `ramp` weights the terms that use them."""

    references: ClassReferences
    ramp: float


class ConsensusReply(Record):
    """A trained model, and each class's mean direction and mean log lengths."""

    update: Update
    directions: Annotated[dict[int, Aggregate], Shape("features")]
    lengths: Annotated[dict[int, Aggregate], Shape("stages")]


class GrcState(State):
    """FedGRC's state: the model and the class references."""

    references: ClassReferences


def direction_loss(units: torch.Tensor, labels: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """The loss that draws each unit vector to its class's direction. A class never reported is a row of zeros."""
    return cross_entropy(dots(units, directions) / _TEMPERATURE, labels)


def length_loss(norms: torch.Tensor, references: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """The squared error of log `norms` against `references`, (B, L). Unseen classes and collapsed rows add 0."""
    counted = (norms >= _SHORTEST) & seen[:, None]
    return (((norms + 1e-6).log() - references).square() * counted).mean(dim=1)


@Step
def train_in_consensus(site: Site[FedGrcSettings], request: ConsensusRequest) -> ConsensusReply:
    """Train on two views of each scan, and report where the classes then lie."""
    model, labels, settings, steps = site.model(request.weights), site.labels.current, site.settings, []
    directions, lengths, seen = (site.compute.tensor(array) for _, array in request.references)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        stages, classes = model.pooled(two_views(batch)), batch.take(labels).repeat(2)
        units, norms = functional.normalize(stages[-1], dim=1), torch.stack([h.norm(dim=1) for h in stages], dim=1)
        steps.append((batch.scans, (norms.detach() + 1e-6).log().unflatten(0, (2, -1)).mean(dim=0)))
        aligned = contrastive(units, classes, _TEMPERATURE) + request.ramp * direction_loss(units, classes, directions)
        sized = request.ramp * length_loss(norms, lengths[classes], seen[classes])
        fitted = cross_entropy(model.head(stages[-1]).float(), classes)
        return fitted + settings.direction_weight * aligned + settings.length_weight * sized

    update, logs = trained(site, model, loss), np.zeros((len(labels), lengths.shape[1]))
    for scans, found in steps:
        logs[scans] += found.cpu().numpy() / settings.local_epochs
    return ConsensusReply(
        update=update, directions=class_means(unit(site.score(model)[0]), labels), lengths=class_means(logs, labels)
    )


class FedGrc(Method[FedGrcSettings, GrcState]):
    """FedGRC's rounds: train against the class references, then average models and references."""

    settings_type = FedGrcSettings
    state_type = GrcState
    steps = (train_in_consensus,)

    @classmethod
    def loss_terms(cls, settings: FedGrcSettings) -> list[str]:
        return ["supervised contrast of two views", "shared class directions", "shared feature lengths"]

    def start(self) -> GrcState:
        sizes = self.settings.dimensions()
        references = ClassReferences(
            directions=np.zeros((sizes["classes"], sizes["features"])),
            lengths=np.zeros((sizes["classes"], sizes["stages"])),
            seen=np.zeros(sizes["classes"], dtype=bool),
        )
        return GrcState(weights=self.federation.initial_weights(), references=references)

    def round(self, state: GrcState, t: int) -> None:
        ramp = min(1, (t + 1) / math.ceil(state.planned / 4)) if t else 0
        request = ConsensusRequest(weights=state.weights, references=state.references, ramp=ramp)
        replies = self.federation.ask_all(train_in_consensus, request)
        adopt(self.federation, state, {site: reply.update for site, reply in replies.items()})
        state.references = state.references.updated(
            pooled_means(reply.directions for reply in replies.values()),
            pooled_means(reply.lengths for reply in replies.values()),
        )
