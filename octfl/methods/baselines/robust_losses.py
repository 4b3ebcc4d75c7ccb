"""FedProx, SCE and FedLSR: federated averaging with another local loss."""

import torch

from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.federation.step import SummedStep
from octfl.methods.baselines.fedavg import averaged, label_loss, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.views import strong_view
from octfl.methods.settings import FedLsrSettings, FedProxSettings, SceSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import (
    cross_entropy,
    entropy,
    jensen_shannon,
    sharpen,
    squared_drift,
    symmetric_cross_entropy,
)

_LSR_SHARPENING_TEMPERATURE = 0.5
_LSR_LOGIT_SCALE = 3  # the inverse temperature of the consistency term
_LSR_RAMP_SHARE = 0.2


@SummedStep
def train_near(site: Site[FedProxSettings], request: Model) -> Update:
    """Train with a proximal term, which holds the model near the weights received."""
    model = site.model(request.weights)
    supervised_loss = label_loss(site, adjust=False)
    drift = squared_drift(model)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        return supervised_loss(model, batch) + site.settings.proximal / 2 * drift()

    return trained(site, model, loss)


class FedProx(HeadFirst[FedProxSettings, State]):
    """FedProx (Li et al., MLSys 2020): FedAvg with a proximal term."""

    settings_type = FedProxSettings
    state_type = State
    steps = (*HeadFirst.steps, train_near)

    @classmethod
    def loss_terms(cls, settings: FedProxSettings) -> list[str]:
        return ["distance from the global model"] if settings.proximal else []

    def round(self, state: State, t: int) -> None:
        averaged(self.federation, state, train_near, Model(weights=state.weights))


@SummedStep
def train_symmetric(site: Site[SceSettings], request: Model) -> Update:
    """Train with symmetric cross entropy."""
    labels = site.labels.current
    settings = site.settings

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images)
        return symmetric_cross_entropy(logits, batch.take(labels), settings.forward_weight, settings.reverse_weight)

    return trained(site, site.model(request.weights), loss)


class Sce(HeadFirst[SceSettings, State]):
    """SCE (Wang et al., ICCV 2019): FedAvg with symmetric cross entropy."""

    settings_type = SceSettings
    state_type = State
    steps = (*HeadFirst.steps, train_symmetric)

    @classmethod
    def loss_terms(cls, settings: SceSettings) -> list[str]:
        return ["reverse cross entropy"]

    def round(self, state: State, t: int) -> None:
        averaged(self.federation, state, train_symmetric, Model(weights=state.weights))


class RampRequest(Model):
    """A request to train, with the ramp of the consistency term, which runs from 0 to 1."""

    ramp: float


def self_regularisation_loss(
    view_logits: tuple[torch.Tensor, ...], labels: torch.Tensor, share: float, ramp: float, settings: FedLsrSettings
) -> torch.Tensor:
    """FedLSR's loss, from the logits of two views. `share` is the first view's weight in the mixed prediction."""
    first, second = view_logits
    mixed = share * first.softmax(dim=1) + (1 - share) * second.softmax(dim=1)
    sharpened = sharpen(mixed, _LSR_SHARPENING_TEMPERATURE)
    peaked = [(_LSR_LOGIT_SCALE * logits).softmax(dim=1).clamp(min=1e-6) for logits in view_logits]
    consistency = settings.consistency_weight * ramp * jensen_shannon(*peaked)
    if settings.variant == "paper":
        mean_entropy = (entropy(first) + entropy(second)) / 2
        supervised = cross_entropy((sharpened + 1e-12).log(), labels)
        return supervised + consistency + settings.confidence_weight * mean_entropy
    # The authors' code passes probabilities where logits are expected, and averages the divergence over the classes.
    classes = sharpened.shape[1]
    return cross_entropy(sharpened, labels) + consistency / classes + settings.confidence_weight * entropy(peaked[0])


@SummedStep
def train_two_views(site: Site[FedLsrSettings], request: RampRequest) -> Update:
    """Train on each scan and on a more strongly augmented view of it."""
    labels = site.labels.current
    augment_strongly = strong_view(site, "view")
    rng = site.rng("mix")

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        views = torch.cat([batch.images, augment_strongly(batch.plain)])
        view_logits = model(views).chunk(2)
        return self_regularisation_loss(view_logits, batch.take(labels), rng.random(), request.ramp, site.settings)

    return trained(site, site.model(request.weights), loss)


class FedLsr(HeadFirst[FedLsrSettings, State]):
    """FedLSR (Jiang et al., CIKM 2022): FedAvg with local self-regularisation."""

    settings_type = FedLsrSettings
    state_type = State
    steps = (*HeadFirst.steps, train_two_views)

    @classmethod
    def loss_terms(cls, settings: FedLsrSettings) -> list[str]:
        return ["sharpened mix of two views' predictions", "agreement of two views", "entropy"]

    def round(self, state: State, t: int) -> None:
        ramp = min(1, t / (_LSR_RAMP_SHARE * state.planned))
        averaged(self.federation, state, train_two_views, RampRequest(weights=state.weights, ramp=ramp))
