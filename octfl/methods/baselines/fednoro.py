"""FedNoRo (Wu et al., IJCAI 2023): finds noisy sites by their class losses, and has them learn from a teacher."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
import torch
from scipy.special import log_softmax

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Judgement, Method, State
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Record
from octfl.federation.settings import Settings
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, adopt, trained
from octfl.methods.common.averaging import Update, shares_by_distance
from octfl.methods.common.class_means import class_means
from octfl.methods.common.schedules import gaussian_ramp, require_rounds, share_of
from octfl.methods.common.site_split import judge_sites
from octfl.methods.common.trust import override_trusted
from octfl.methods.settings import FedNoRoSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, distillation, log_prior

SettingsT = TypeVar("SettingsT", bound=Settings)


class DistillationRequest(Model):
    """A request to train, in which `weight` is the share of distillation in the loss."""

    weight: float = 0


class ClassLosses(Record):
    """The mean cross entropy of each class."""

    by_class: Annotated[dict[int, Aggregate], Shape(1)]


def taught_loss(
    logits: torch.Tensor, labels: torch.Tensor, teacher: torch.Tensor, present: torch.Tensor, weight: float
) -> torch.Tensor:
    """A noisy site's loss, from logits that are already adjusted. `present` is 1 for the classes that it holds."""
    return (1 - weight) * cross_entropy(logits, labels) + weight * distillation(logits, teacher, 0.8, present)


def teacher_ramp(t: int, warm: int, rounds: int) -> float:
    """The ramp of distillation, which rises to 1 between the end of Stage 1 and the middle of the run."""
    return gaussian_ramp((t - warm) / (max(warm + 1, share_of(rounds, 0.5) - 1) - warm))


def loss_profiles(losses: np.ndarray) -> np.ndarray:
    """Scale losses, sites by classes with NaN for missing, from 0 to 1 in each class. Drop the constant classes."""
    losses = losses[:, ~np.isnan(losses).all(axis=0)]
    raised = np.nan_to_num(losses - np.nanmin(losses, axis=0))
    raised = raised[:, raised.max(axis=0) > 0]
    return raised / raised.max(axis=0)


@Step
def train_adjusted(site: Site[Any], request: DistillationRequest) -> Update:
    """Train with logit adjustment among the site's own classes, and distil if `weight` is not 0."""
    labels, counts, tensor = site.labels.current, site.class_counts(), site.compute.tensor
    offset, present = tensor(log_prior(counts, drop_absent=True)), tensor(np.sign(counts).astype(float))
    teacher = site.model(request.weights, "teacher").eval() if request.weight else None

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images) + offset
        if teacher is None:
            return cross_entropy(logits, batch.take(labels))
        with torch.no_grad():
            taught = teacher(batch.images)
        return taught_loss(logits, batch.take(labels), taught, present, request.weight)

    epochs = site.settings.local_epochs if np.count_nonzero(counts) > 1 else 0  # one class gives no gradient
    return trained(site, site.model(request.weights), loss, epochs=epochs)


@Step
def measure_losses(site: Site[Any], request: Model) -> ClassLosses:
    """Score the scans under the model that Stage 1 ended on."""
    logs, labels = log_softmax(site.score(site.model(request.weights))[1], axis=1), site.labels.current
    return ClassLosses(by_class=class_means(-np.take_along_axis(logs, labels[:, None], axis=1), labels))


class SplitByLoss(Method[SettingsT, State]):
    """The base of FedNoRo and FedELC: warm up, judge the sites once, then weight noisy ones down by distance."""

    state_type = State
    warm_up: ClassVar[float]

    @classmethod
    def check(cls, settings: SettingsT, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "the sites are judged only after a first round")

    def train_judged(self, state: State, t: int) -> Mapping[str, Update]:
        """Train one round of Stage 2 at every site."""
        raise NotImplementedError

    def _judge(self, state: State) -> None:
        federation, classes = self.federation, range(len(self.federation.classes))
        replies = federation.ask_all(measure_losses, Model(weights=state.weights))
        losses = [[r.by_class[c].values[0] if c in r.by_class else np.nan for c in classes] for r in replies.values()]
        missed = Judgement(verdict="noisy", reason="It missed the step that judges the sites, and counts as noisy.")
        state.judgements = override_trusted(dict.fromkeys(federation.sites, missed), self.settings.trusted_sites)
        profiles = loss_profiles(np.array(losses, dtype=np.float64))
        judge_sites(federation, state, dict(zip(replies, profiles, strict=True)), "class losses")

    def round(self, state: State, t: int) -> None:
        federation = self.federation
        if t < share_of(state.planned, self.warm_up):
            adopt(federation, state, federation.ask_all(train_adjusted, DistillationRequest(weights=state.weights)))
            return
        if not state.judgements:
            self._judge(state)
        updates = dict(sorted(self.train_judged(state, t).items()))
        adopt(federation, state, updates, shares_by_distance(updates, state.sites("clean"), state.sites("noisy")))


class FedNoRo(SplitByLoss[FedNoRoSettings]):
    """FedNoRo's Stage 2: noisy sites distil from the global model."""

    settings_type = FedNoRoSettings
    steps = (train_adjusted, measure_losses)
    warm_up = 0.1

    @classmethod
    def loss_terms(cls, settings: FedNoRoSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT, "distillation from the global model, at noisy sites"]

    def train_judged(self, state: State, t: int) -> Mapping[str, Update]:
        ramp = teacher_ramp(t, share_of(state.planned, self.warm_up), state.planned)
        requests = dict.fromkeys(self.federation.sites, DistillationRequest(weights=state.weights))
        taught = DistillationRequest(weights=state.weights, weight=self.settings.teacher_weight * ramp)
        return self.federation.ask(train_adjusted, requests | dict.fromkeys(state.sites("noisy"), taught))
