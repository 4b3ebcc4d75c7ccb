"""FedNoRo (Wu et al., IJCAI 2023): finds noisy sites by their per-class losses, and adds distillation there."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import torch
from scipy.special import log_softmax

from octfl.federation.client.site import Site
from octfl.federation.method import Judgement, State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, adopt, trained
from octfl.methods.common.averaging import Update, shares_by_distance
from octfl.methods.common.class_means import class_means
from octfl.methods.common.judging import Judging
from octfl.methods.common.schedules import gaussian_ramp, require_rounds, share_of_rounds
from octfl.methods.common.site_split import judge_sites
from octfl.methods.common.trust import override_trusted
from octfl.methods.settings import FedNoRoSettings, JudgingSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, distillation, log_prior

SettingsT = TypeVar("SettingsT", bound=JudgingSettings)
_TEMPERATURE = 0.8


class DistillationRequest(Model):
    """A request to train, with the share of distillation in the loss."""

    distillation_weight: float = 0


class ClassLosses(Record):
    """The mean cross entropy of each class."""

    by_class: Annotated[dict[int, Aggregate], Shape(1)]


def noisy_site_loss(
    logits: torch.Tensor, labels: torch.Tensor, teacher_logits: torch.Tensor, present: torch.Tensor, weight: float
) -> torch.Tensor:
    """Blend cross entropy with distillation. `logits` are already adjusted; `present` is 1 for the site's classes."""
    supervised = (1 - weight) * cross_entropy(logits, labels)
    distilled = weight * distillation(logits, teacher_logits, _TEMPERATURE, present)
    return supervised + distilled


def distillation_ramp(t: int, warm_up_rounds: int, rounds: int) -> float:
    """The ramp of the distillation weight, which rises to 1 between the warm-up's end and the middle of the run."""
    end = max(warm_up_rounds + 1, share_of_rounds(rounds, 0.5) - 1)
    return gaussian_ramp((t - warm_up_rounds) / (end - warm_up_rounds))


def loss_profiles(losses: np.ndarray) -> np.ndarray:
    """Min-max scale each class's losses over the sites, and drop the classes in which they do not differ.

    Args:
        losses: Shape (sites, C). NaN, for a class that a site did not report, counts as that class's lowest loss.
    """
    reported = losses[:, ~np.isnan(losses).all(axis=0)]
    excess = np.nan_to_num(reported - np.nanmin(reported, axis=0))
    excess = excess[:, excess.max(axis=0) > 0]
    return excess / excess.max(axis=0)


@Step
def train_adjusted(site: Site[Any], request: DistillationRequest) -> Update:
    """Train with logit adjustment among the site's own classes, and with distillation if its weight is not 0."""
    labels = site.labels.current
    counts = site.class_counts()
    offset = site.compute.tensor(log_prior(counts, drop_absent=True))
    present = site.compute.tensor(np.sign(counts).astype(float))
    teacher = site.model(request.weights, "teacher").eval() if request.distillation_weight else None

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images) + offset
        if teacher is None:
            return cross_entropy(logits, batch.take(labels))
        with torch.no_grad():
            teacher_logits = teacher(batch.images)
        return noisy_site_loss(logits, batch.take(labels), teacher_logits, present, request.distillation_weight)

    epochs = site.settings.local_epochs if np.count_nonzero(counts) > 1 else 0  # one class gives no gradient
    return trained(site, site.model(request.weights), loss, epochs=epochs)


@Step
def measure_losses(site: Site[Any], request: Model) -> ClassLosses:
    """Report each class's mean loss under the model that the warm-up ended with."""
    labels = site.labels.current
    _, logits = site.score(site.model(request.weights))
    losses = -np.take_along_axis(log_softmax(logits, axis=1), labels[:, None], axis=1)
    return ClassLosses(by_class=class_means(losses, labels))


class SplitByLoss(Judging[SettingsT, State]):
    """The base of FedNoRo and FedELC: warm up, judge the sites once, then use distance-aware aggregation."""

    state_type = State
    warm_up_share: ClassVar[float]

    @classmethod
    def check(cls, settings: SettingsT, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "the sites are judged only after a first round")

    def train_stage_two(self, state: State, t: int) -> Mapping[str, Update]:
        """Train one round of Stage 2 at every site."""
        raise NotImplementedError

    def round(self, state: State, t: int) -> None:
        federation = self.federation
        if t < share_of_rounds(state.planned, self.warm_up_share):
            adopt(federation, state, federation.ask_all(train_adjusted, DistillationRequest(weights=state.weights)))
            return
        if self.settings.judges_as_published and not state.judgements:
            self._judge_by_losses(state)
        updates = dict(sorted(self.train_stage_two(state, t).items()))
        adopt(federation, state, updates, shares_by_distance(updates, state.sites("clean"), state.sites("noisy")))

    def _judge_by_losses(self, state: State) -> None:
        federation = self.federation
        replies = federation.ask_all(measure_losses, Model(weights=state.weights))
        losses = np.full((len(replies), len(federation.classes)), np.nan)
        for row, reply in enumerate(replies.values()):
            for label in range(len(federation.classes)):
                if label in reply.by_class:
                    losses[row, label] = reply.by_class[label].values[0]
        missed = Judgement(verdict="noisy", reason="It missed the step that judges the sites, and counts as noisy.")
        state.judgements = override_trusted(dict.fromkeys(federation.sites, missed), self.settings.trusted_sites)
        profiles = dict(zip(replies, loss_profiles(losses), strict=True))
        judge_sites(federation, state, profiles, "class losses")


class FedNoRo(SplitByLoss[FedNoRoSettings]):
    """FedNoRo's Stage 2: noisy sites distil from the global model."""

    settings_type = FedNoRoSettings
    steps = (*Judging.steps, train_adjusted, measure_losses)
    warm_up_share = 0.1

    @classmethod
    def loss_terms(cls, settings: FedNoRoSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT, "distillation from the global model, at noisy sites"]

    def train_stage_two(self, state: State, t: int) -> Mapping[str, Update]:
        ramp = distillation_ramp(t, share_of_rounds(state.planned, self.warm_up_share), state.planned)
        plain = DistillationRequest(weights=state.weights)
        distilling = DistillationRequest(weights=state.weights, distillation_weight=self.settings.teacher_weight * ramp)
        requests = dict.fromkeys(self.federation.sites, plain) | dict.fromkeys(state.sites("noisy"), distilling)
        return self.federation.ask(train_adjusted, requests)
