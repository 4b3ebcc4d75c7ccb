"""FedAvg (McMahan et al., AISTATS 2017), and the local training that other methods build on."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from octfl.audit.proposal import NO_LABEL
from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.records import Record
from octfl.federation.server.aggregation import SumLost
from octfl.federation.server.federation import Federation
from octfl.federation.settings import Settings
from octfl.federation.step import ReplyT, RequestT, Step, SummedStep
from octfl.methods.common.averaging import Update, combine, mean_of, measures, shares_by_size
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.settings import HeadFirstSettings
from octfl.models.backbones import Classifier
from octfl.models.weights import weights_of
from octfl.training.loop import Loss
from octfl.training.losses import cross_entropy, log_prior

LOGIT_ADJUSTMENT = "logit adjustment"


class Training(Record):
    """A request to train: the weights to start from, and whether to adjust the logits by the site's class shares."""

    weights: dict[str, np.ndarray]
    logit_adjust: bool = False


def logit_offset(site: Site[Any], adjust: bool) -> torch.Tensor:
    """The offset of logit adjustment, (C,): the log shares of the labels in force, or zeros."""
    return site.compute.tensor(log_prior(site.class_counts()) * adjust)


def label_loss(site: Site[Any], adjust: bool) -> Loss:
    """Cross entropy against the labels in force, which are soft where the method has stored targets."""
    targets = site.labels.targets()
    offset = logit_offset(site, adjust)
    return lambda model, batch: cross_entropy(model(batch.images) + offset, batch.take(targets))


def trained(site: Site[Any], model: Classifier, loss: Loss, **changes: Any) -> Update:
    """Train `model` with `site.fit`, and return its `Update`, which counts every scan that has a given label."""
    mean = site.fit(model, loss, **changes)
    return Update(weights=weights_of(model), scans=int((site.labels.given != NO_LABEL).sum()), loss=mean)


@SummedStep
def train(site: Site[Settings], request: Training) -> Update:
    """Train on the labels in force."""
    return trained(site, site.model(request.weights), label_loss(site, request.logit_adjust))


def adopt(
    federation: Federation, state: State, updates: Mapping[str, Update], shares: Mapping[str, float] | None = None
) -> None:
    """Make the average of `updates`, by size unless `shares` are given, the global model, and report the round."""
    shares = shares_by_size(updates) if shares is None else shares
    state.weights = combine(updates, shares, state.weights)
    federation.measures |= measures(updates, shares)


def averaged(
    federation: Federation,
    state: State,
    step: Step[RequestT, ReplyT],
    request: RequestT,
    sites: Iterable[str] | None = None,
) -> dict[str, ReplyT]:
    """Have `sites` train, and make their models' average by size the global model. It needs only their sum.

    The step replies with an `Update`, or with a record that has one as `update`. Returns what each site sent in the
    clear. If a masked sum is lost, the round is dropped.
    """
    try:
        summed = federation.sum(step, request, sites)
    except SumLost:
        state.note(
            f"Round {federation.round} left the model as it was: a site was lost before the round's masked sum could "
            "be opened, and it may not be taken over other sites."
        )
        return {}
    if not federation.masked:
        adopt(federation, state, {site: _update_in(reply) for site, reply in summed.each.items()})
        return summed.each
    total = _update_in(summed.total)
    if total.scans:
        state.weights = mean_of(total, state.weights)
        federation.measures["loss"] = total.loss / total.scans
    return summed.each


def _update_in(reply: Any) -> Update:
    return reply if isinstance(reply, Update) else reply.update


def averaging_round(federation: Federation, state: State, sites: Iterable[str], *, logit_adjust: bool) -> None:
    """Have `sites` train the global model, and average their models by size."""
    averaged(federation, state, train, Training(weights=state.weights, logit_adjust=logit_adjust), sites)


class FedAvg(HeadFirst[HeadFirstSettings, State]):
    """FedAvg's rounds: train at every site, and average by size."""

    settings_type = HeadFirstSettings
    state_type = State
    steps = (*HeadFirst.steps, train)

    def round(self, state: State, t: int) -> None:
        averaging_round(self.federation, state, self.federation.sites, logit_adjust=False)
