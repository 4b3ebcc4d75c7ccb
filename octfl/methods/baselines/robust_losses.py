"""FedProx, SCE and FedLSR: federated averaging with another loss."""

import torch

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import averaged, label_loss, trained
from octfl.methods.common.averaging import Update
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


@Step
def train_near(site: Site[FedProxSettings], request: Model) -> Update:
    """Train with a proximal term, which holds the model near the weights received."""
    model = site.model(request.weights)
    plain, drift = label_loss(site, adjust=False), squared_drift(model)
    return trained(site, model, lambda model, batch: plain(model, batch) + site.settings.proximal / 2 * drift())


class FedProx(Method[FedProxSettings, State]):
    """FedProx (Li et al., MLSys 2020): FedAvg with a proximal term."""

    settings_type = FedProxSettings
    state_type = State
    steps = (train_near,)

    @classmethod
    def loss_terms(cls, settings: FedProxSettings) -> list[str]:
        return ["distance from the global model"] * bool(settings.proximal)

    def round(self, state: State, t: int) -> None:
        averaged(self.federation, state, train_near, Model(weights=state.weights))


@Step
def train_symmetric(site: Site[SceSettings], request: Model) -> Update:
    """Train with symmetric cross entropy."""
    labels, weights = site.labels.current, (site.settings.forward_weight, site.settings.reverse_weight)
    return trained(
        site,
        site.model(request.weights),
        lambda model, batch: symmetric_cross_entropy(model(batch.images), batch.take(labels), *weights),
    )


class Sce(Method[SceSettings, State]):
    """SCE (Wang et al., ICCV 2019): FedAvg with symmetric cross entropy."""

    settings_type = SceSettings
    state_type = State
    steps = (train_symmetric,)

    @classmethod
    def loss_terms(cls, settings: SceSettings) -> list[str]:
        return ["reverse cross entropy"]

    def round(self, state: State, t: int) -> None:
        averaged(self.federation, state, train_symmetric, Model(weights=state.weights))


class RampRequest(Model):
    """A request to train, with the ramp of the consistency term, which runs from 0 to 1."""

    ramp: float


def self_regularised(
    views: tuple[torch.Tensor, ...], labels: torch.Tensor, share: float, ramp: float, settings: FedLsrSettings
) -> torch.Tensor:
    """FedLSR's loss, from two views' logits. `share` is the first view's in the mixed prediction."""
    first, second = views
    sharp = sharpen(share * first.softmax(dim=1) + (1 - share) * second.softmax(dim=1), 0.5)
    peaked = [(3 * logits).softmax(dim=1).clamp(min=1e-6) for logits in views]
    disagreement = settings.consistency_weight * ramp * jensen_shannon(*peaked)
    if settings.variant == "paper":
        doubt = (entropy(first) + entropy(second)) / 2
        return cross_entropy((sharp + 1e-12).log(), labels) + disagreement + settings.confidence_weight * doubt
    return (
        cross_entropy(sharp, labels) + disagreement / sharp.shape[1] + settings.confidence_weight * entropy(peaked[0])
    )


@Step
def train_two_views(site: Site[FedLsrSettings], request: RampRequest) -> Update:
    """Train on each scan and on a stronger view of it."""
    labels, view, rng = site.labels.current, strong_view(site, "view"), site.rng("mix")

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        views = model(torch.cat([batch.images, view(batch.plain)])).chunk(2)
        return self_regularised(views, batch.take(labels), rng.random(), request.ramp, site.settings)

    return trained(site, site.model(request.weights), loss)


class FedLsr(Method[FedLsrSettings, State]):
    """FedLSR (Jiang et al., CIKM 2022): FedAvg with local self-regularisation."""

    settings_type = FedLsrSettings
    state_type = State
    steps = (train_two_views,)

    @classmethod
    def loss_terms(cls, settings: FedLsrSettings) -> list[str]:
        return ["sharpened mix of two views' predictions", "agreement of two views", "entropy"]

    def round(self, state: State, t: int) -> None:
        request = RampRequest(weights=state.weights, ramp=min(1, t / (0.2 * state.planned)))
        averaged(self.federation, state, train_two_views, request)
