"""FedRG at a site: contrastive pre-training, flagging atypical scans, and training through a transition matrix."""

from typing import Annotated

import numpy as np
import torch
from torch.nn import functional

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.common.seeds import draw_seed
from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import PerSite
from octfl.federation.step import SummedStep
from octfl.methods.baselines.fedavg import trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.vectors import blend, one_hot, unit
from octfl.methods.common.views import strong_view
from octfl.methods.published.fedrg import geometry
from octfl.methods.settings import FedRgSettings
from octfl.models.backbones import Classifier
from octfl.models.heads import Projector
from octfl.models.saved import model_hash
from octfl.training.loop import Batch, apply
from octfl.training.losses import contrastive, symmetric_cross_entropy

_MIN_SCANS_AT_SITE = 20
_MIN_SCANS_IN_CLASS = 5
_MIN_SCANS_PER_CLUSTER = 10
_TEMPERATURE = 0.07
_UPDATE_SHARE = 0.5
_CLUSTERS_KEY = "clusters"
_TRANSITION_KEY = "transition"


class Clusters(Record):
    """The site's mixture, and the template, (C, G): each class's distribution over the clusters, from clean scans."""

    mixture: geometry.Mixture
    template: np.ndarray


class Transition(Record):
    """The noise transition matrix, (C, C): the probability that a scan of the row's class has the column's label."""

    matrix: np.ndarray


class FlagReply(Record):
    """A trained model, and how many scans were flagged."""

    update: Update
    flagged: Annotated[int, PerSite]


def noise_absorbing_loss(
    logits: torch.Tensor, labels: torch.Tensor, flagged: torch.Tensor, transition: torch.Tensor, settings: FedRgSettings
) -> torch.Tensor:
    """The batch's loss: symmetric cross entropy, plus the forward-corrected loss of the scans where `flagged` is 1."""
    label_probabilities = (logits.softmax(dim=1) * transition.T[labels]).sum(dim=1)
    corrected_losses = -(label_probabilities + 1e-12).log()
    flagged_loss = (corrected_losses * flagged).sum() / (flagged.sum() + 1e-8)
    robust_loss = symmetric_cross_entropy(logits, labels).mean()
    return settings.robust_weight * robust_loss + settings.flagged_weight * flagged_loss


@SummedStep
def pretrain(site: Site[FedRgSettings], request: Model) -> Update:
    """Pre-train in Stage I, by contrasting two views of each scan. Unlabelled scans take part."""
    augment_strongly = strong_view(site, "view")

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        views = torch.cat([batch.images, augment_strongly(batch.plain)])
        projections = functional.normalize(model(views), dim=1)
        scan_of_view = torch.arange(len(batch.scans), device=projections.device).repeat(2)
        return contrastive(projections, scan_of_view, _TEMPERATURE)

    scans = np.flatnonzero(~site.labels.excluded)
    model = site.model(request.weights, head=Projector)
    return trained(site, model, loss, scans=scans, learning_rate=site.settings.pretraining_rate)


def _embed_on_sphere(
    site: Site[FedRgSettings], model: Classifier, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each scan's unit embedding, (N, D), and its reliability, (N,), from how well a second view agrees."""
    labelled = site.labelled()
    augment_strongly = strong_view(site, "scoring")
    with site.compute.autocast():
        view_features = apply(lambda images: model.features(augment_strongly(images)), site.images, site.compute)
    if site.settings.reference_scoring:
        centre = np.zeros(features.shape[1])
    else:
        centre = features[labelled].mean(axis=0, dtype=np.float64)
    embeddings = unit(features - centre)
    return embeddings, geometry.view_agreement(embeddings, unit(view_features - centre), labelled)


def _update_mixture(
    site: Site[FedRgSettings], previous: Clusters | None, embeddings: np.ndarray, reliability: np.ndarray
) -> geometry.Mixture:
    """Take one damped EM step on the labelled scans, from the previous mixture or else from k-means."""
    labelled = site.labelled()
    if previous is None:
        clusters = max(2, min(site.classes, len(labelled) // _MIN_SCANS_PER_CLUSTER))
        mixture = geometry.initial_mixture(embeddings[labelled], clusters, draw_seed(site.rng("clusters")))
    else:
        mixture = previous.mixture
    responsibilities = mixture.responsibilities(embeddings[labelled], reliability[labelled])
    return mixture.towards(geometry.fit_mixture(embeddings[labelled], responsibilities), _UPDATE_SHARE)


def _flag_atypical_scans(
    site: Site[FedRgSettings], model: Classifier, features: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Update the mixture and the template. Returns the flags, (N,), and the scores behind them."""
    labels = site.labels.current
    is_large_class = site.class_counts() >= _MIN_SCANS_IN_CLASS
    no_flags = np.zeros(len(labels), dtype=bool)
    if len(site.labelled()) < _MIN_SCANS_AT_SITE or is_large_class.sum() < 2:
        return no_flags, {}

    previous = site.recall(_CLUSTERS_KEY, Clusters)
    embeddings, reliability = _embed_on_sphere(site, model, features)
    mixture = _update_mixture(site, previous, embeddings, reliability)
    memberships = mixture.responsibilities(embeddings, reliability)[:, 1:]
    template = previous.template if previous else geometry.class_template(memberships, labels, site.classes)
    if site.settings.reference_scoring:
        name = "match"
        score = geometry.template_match(memberships, labels, template)
    else:
        name = "support"
        score = geometry.label_support(memberships, labels, site.classes)
    is_judged = (labels != NO_LABEL) & is_large_class[labels]
    typical = geometry.typical_probability(score, is_judged)
    if typical is not None:
        is_clean = typical > 0.5
        clean_template = geometry.class_template(memberships[is_clean], labels[is_clean], site.classes)
        template = blend(template, clean_template, _UPDATE_SHARE)
    if np.isfinite(template).all():
        site.remember(_CLUSTERS_KEY, Clusters(mixture=mixture, template=template))

    if typical is None or site.trusted:
        return no_flags, {}
    flagged = (typical <= 0.5) & ~site.labels.decided
    if not site.settings.reference_scoring:
        flagged &= score < 0.5
    return flagged, {name: score, "typical": typical}


@SummedStep
def train_absorbing(site: Site[FedRgSettings], request: Model) -> FlagReply:
    """Stage II: log atypical scans as suspects, then train the model and the site's transition matrix."""
    labels = site.labels.current
    model = site.model(request.weights)
    features, logits = site.score(model)
    flagged, scores = _flag_atypical_scans(site, model, features)
    best_other_class = np.where(one_hot(labels, site.classes), -np.inf, logits).argmax(axis=1)
    suspects = np.where(flagged, best_other_class, NO_LABEL)
    reason = "Its label is unusual among the scans that resemble it."
    site.labels.propose(Proposal(site.labels.given, reason, scores, model_hash(request.weights), suspects))

    previous = site.recall(_TRANSITION_KEY, Transition)
    matrix = previous.matrix.copy() if previous else np.eye(site.classes)
    transition = site.compute.tensor(matrix).requires_grad_()
    flags = flagged.astype(np.float32)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images)
        return noise_absorbing_loss(logits, batch.take(labels), batch.take(flags), transition, site.settings)

    def renormalise_rows() -> None:
        transition.data = functional.normalize(transition.data.clamp(min=1e-6), p=1, dim=1)

    update = trained(
        site,
        model,
        loss,
        private=[transition],
        private_rate=site.settings.transition_rate,
        after_step=renormalise_rows,
    )
    site.remember(_TRANSITION_KEY, Transition(matrix=transition.detach().cpu().numpy()))
    return FlagReply(update=update, flagged=int(flagged.sum()))
