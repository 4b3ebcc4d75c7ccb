"""FedRG at a site: its loss and its steps."""

from typing import Annotated

import numpy as np
import torch
from torch.nn import functional

from octfl.audit.store import NO_LABEL, Proposal
from octfl.common.seeds import draw_seed
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import PerSite
from octfl.federation.protocol.records import Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.vectors import blend, one_hot, unit
from octfl.methods.common.views import strong_view
from octfl.methods.published.fedrg import geometry
from octfl.methods.settings import FedRgSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch, apply
from octfl.training.losses import contrastive, symmetric_cross_entropy

_FEWEST_AT_SITE, _FEWEST_IN_CLASS = 20, 5
_TEMPERATURE, _MOMENTUM = 0.07, 0.5


class Clusters(Record):
    """The site's mixture, and the template, (C, G), of its clean scans."""

    mixture: geometry.Mixture
    template: np.ndarray


class Transition(Record):
    """The transition matrix, (C, C): the chance that a scan of the row's class has the column's label."""

    matrix: np.ndarray


class FlagReply(Record):
    """A trained model, and how many scans were flagged."""

    update: Update
    flagged: Annotated[int, PerSite]


def absorbing_loss(
    logits: torch.Tensor, labels: torch.Tensor, flagged: torch.Tensor, transition: torch.Tensor, settings: FedRgSettings
) -> torch.Tensor:
    """The batch's loss: symmetric cross entropy, plus the transition loss of the scans where `flagged` is 1."""
    through = -((logits.softmax(dim=1) * transition.T[labels]).sum(dim=1) + 1e-12).log()
    absorbed = (through * flagged).sum() / (flagged.sum() + 1e-8)
    return settings.robust_weight * symmetric_cross_entropy(logits, labels).mean() + settings.flagged_weight * absorbed


@Step
def pretrain(site: Site[FedRgSettings], request: Model) -> Update:
    """Pre-train in Stage I, by contrast of two views of each scan. Unlabelled scans take part."""
    view = strong_view(site, "view")

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        units = functional.normalize(model(torch.cat([batch.images, view(batch.plain)])), dim=1)
        return contrastive(units, torch.arange(len(batch.scans), device=units.device).repeat(2), _TEMPERATURE)

    scans = np.flatnonzero(~site.labels.excluded)
    return trained(site, site.model(request.weights), loss, scans=scans, learning_rate=site.settings.pretraining_rate)


def _flags(
    site: Site[FedRgSettings], model: Classifier, features: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Update the mixture and the template. Returns the flags, (N,), and the scores behind them."""
    labels, scans, counts = site.labels.current, site.labelled(), site.class_counts()
    none = np.zeros(len(labels), dtype=bool)
    if len(scans) < _FEWEST_AT_SITE or (counts >= _FEWEST_IN_CLASS).sum() < 2:
        return none, {}
    view, plain = strong_view(site, "scoring"), site.settings.reference_scoring
    with site.compute.autocast():
        viewed = apply(lambda images: model.features(view(images)), site.images, site.compute)
    centre = features[scans].mean(axis=0, dtype=np.float64) * (not plain)
    z = unit(features - centre)
    reliability, known = geometry.view_agreement(z, unit(viewed - centre), scans), site.recall("clusters", Clusters)
    if known is None:
        clusters = max(2, min(site.classes, len(scans) // 10))
        mixture = geometry.first_mixture(z[scans], clusters, draw_seed(site.rng("clusters")))
    else:
        mixture = known.mixture
    fitted = geometry.fitted_mixture(z[scans], mixture.responsibilities(z[scans], reliability[scans]))
    mixture = mixture.towards(fitted, _MOMENTUM)
    shares = mixture.responsibilities(z, reliability)[:, 1:]
    template = known.template if known else geometry.template(shares, labels, site.classes)
    match, relative = geometry.typicality(shares, labels, template)
    typical = geometry.fitting(
        match if plain else relative, (labels != NO_LABEL) & (counts[labels] >= _FEWEST_IN_CLASS)
    )
    if typical is not None:
        clean = typical > 0.5
        template = blend(template, geometry.template(shares[clean], labels[clean], site.classes), _MOMENTUM)
    if np.isfinite(template).all():
        site.remember("clusters", Clusters(mixture=mixture, template=template))
    if typical is None or site.trusted:
        return none, {}
    flagged = (typical <= 0.5) & (plain | (relative < 0.5)) & ~site.labels.decided
    return flagged, {"match": match, "relative_match": relative, "typical": typical}


@Step
def train_absorbing(site: Site[FedRgSettings], request: Model) -> FlagReply:
    """Flag untypical scans as suspects in Stage II, then train, with theirs also through the transition matrix."""
    model, labels = site.model(request.weights), site.labels.current
    features, logits = site.score(model)
    flagged, scores = _flags(site, model, features)
    rival = np.where(one_hot(labels, site.classes), -np.inf, logits).argmax(axis=1)
    reason = "It lies in a cluster that is unusual for its label."
    suspects = np.where(flagged, rival, NO_LABEL)
    site.labels.propose(Proposal(site.labels.given, reason, scores, model_hash(request.weights), suspects))

    learnt = site.recall("transition", Transition)
    transition = site.compute.tensor(learnt.matrix.copy() if learnt else np.eye(site.classes)).requires_grad_()
    weights = flagged.astype(np.float32)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        return absorbing_loss(model(batch.images), batch.take(labels), batch.take(weights), transition, site.settings)

    def keep_stochastic() -> None:
        transition.data = functional.normalize(transition.data.clamp(min=1e-6), p=1, dim=1)

    rate = site.settings.transition_rate
    update = trained(site, model, loss, private=[transition], private_rate=rate, after_step=keep_stochastic)
    site.remember("transition", Transition(matrix=transition.detach().cpu().numpy()))
    return FlagReply(update=update, flagged=int(flagged.sum()))
