"""FedProx, SCE and FedLSR: federated averaging with another loss."""

from typing import Literal

import torch
from pydantic import Field

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.federation.settings import Settings
from octfl.federation.step import Step
from octfl.methods.common.averaging import Update
from octfl.methods.common.views import TwoViewSettings, strong_view
from octfl.methods.fedavg import adopt, label_loss, trained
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


class FedProxSettings(Settings):
    """Adds the pull towards the global model."""

    proximal: float = Field(
        0.2, ge=0, description="μ: the loss adds μ/2 times the squared distance from the global model."
    )


@Step
def train_near(site: Site[FedProxSettings], request: Model) -> Update:
    """Train, held near the weights received."""
    model = site.model(request.weights)
    plain, drift = label_loss(site, adjust=False), squared_drift(model)
    return trained(site, model, lambda model, batch: plain(model, batch) + site.settings.proximal / 2 * drift())


class FedProx(Method[FedProxSettings, State]):
    """Holds each site near the global model. A baseline for sites that differ; it believes every label."""

    settings_type = FedProxSettings
    state_type = State
    steps = (train_near,)

    @classmethod
    def loss_terms(cls, settings: FedProxSettings) -> list[str]:
        return ["distance from the global model"] * bool(settings.proximal)

    def round(self, state: State, t: int) -> None:
        adopt(self.federation, state, self.federation.ask_all(train_near, Model(weights=state.weights)))


class SceSettings(Settings):
    """Adds the weights of the two directions."""

    forward_weight: float = Field(0.1, ge=0, description="α: of cross entropy.")
    reverse_weight: float = Field(1.0, ge=0, description="β: of reverse cross entropy.")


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
    """A loss that wrong labels sway less. Cheap protection from scattered errors, which it does not point out."""

    settings_type = SceSettings
    state_type = State
    steps = (train_symmetric,)

    @classmethod
    def loss_terms(cls, settings: SceSettings) -> list[str]:
        return ["reverse cross entropy"]

    def round(self, state: State, t: int) -> None:
        adopt(self.federation, state, self.federation.ask_all(train_symmetric, Model(weights=state.weights)))


class FedLsrSettings(TwoViewSettings):
    """Adds the terms of self-regularisation."""

    variant: Literal["code", "paper"] = Field(
        "code", description="The loss of the authors' `code`, or of their `paper`."
    )
    consistency_weight: float = Field(0.4, ge=0, description="γ: of the two views' disagreement, after its ramp.")
    confidence_weight: float = Field(0.6, ge=0, description="Of the predictions' entropy.")


class Ramped(Model):
    """`ramp` runs from 0 to 1."""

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
def train_two_views(site: Site[FedLsrSettings], request: Ramped) -> Update:
    """Train on each scan and on a stronger view of it."""
    labels, view, rng = site.labels.current, strong_view(site, "view"), site.rng("mix")

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        views = model(torch.cat([batch.images, view(batch.plain)])).chunk(2)
        return self_regularised(views, batch.take(labels), rng.random(), request.ramp, site.settings)

    return trained(site, site.model(request.weights), loss)


class FedLsr(Method[FedLsrSettings, State]):
    """Keeps two views of a scan in agreement, so that wrong labels are not memorised. It points out none."""

    settings_type = FedLsrSettings
    state_type = State
    steps = (train_two_views,)

    @classmethod
    def loss_terms(cls, settings: FedLsrSettings) -> list[str]:
        return ["sharpened mix of two views' predictions", "agreement of two views", "entropy"]

    def round(self, state: State, t: int) -> None:
        request = Ramped(weights=state.weights, ramp=min(1, t / (0.2 * state.planned)))
        adopt(self.federation, state, self.federation.ask_all(train_two_views, request))
