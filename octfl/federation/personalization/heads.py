"""The closing step that any method can have: a shared Mahalanobis head, and a personal one at each site."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch

from octfl.federation.client.frozen_encoder import whole_model
from octfl.federation.client.patients import patients_in
from octfl.federation.client.scoring import Evaluation, ScoredModel, held_back_table, network_for
from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.server.federation import Federation
from octfl.federation.server.site_scores import scored_model
from octfl.federation.settings import TrainingSettings
from octfl.federation.step import Step
from octfl.models import mahalanobis
from octfl.models.heads import MahalanobisHead, with_head
from octfl.models.weights import stage_widths
from octfl.training.loop import apply


class Moments(Record):
    """The mean features of each class that the site may report, and those scans' scatter about them.

    `corrected` says whether any edit of the method's is in force.
    """

    corrected: bool | None = None
    means: Annotated[dict[int, Aggregate], Shape("pooled")] = {}
    scatter: Annotated[Scatter | None, Shape("pooled")] = None


class HeadRequest(ScoredModel):
    """The request to personalise: the final model, and in `geometry` the fields of its head's `ClassGaussians`."""

    geometry: dict[str, np.ndarray]


class HeadEvaluations(Record):
    """The scores of the site's held-back scans under the shared head and under its own."""

    shared: Evaluation
    personal: Evaluation


@dataclass(frozen=True)
class _OwnMeans:
    """The mean features of all the site's classes, including those that it does not report."""

    by_class: mahalanobis.ClassMeans


@Step
def report_moments(site: Site[TrainingSettings], request: ScoredModel) -> Moments:
    """Report the class means and the within-class scatter of the final encoder's features."""
    model = network_for(site, request).eval()
    labels = site.labels.current
    pooled = apply(lambda images: torch.cat(model.pooled(images), dim=1), site.images, site.compute).astype(np.float64)
    means = {c: (n, pooled[labels == c].mean(axis=0)) for c, n in enumerate(site.class_counts().tolist()) if n}
    site.set_working(_OwnMeans(means))
    enough = site.class_patients() >= site.min_class_count
    reported = {c: Aggregate(count=n, values=mean) for c, (n, mean) in means.items() if enough[c]}
    if not reported or not site.head_statistics:
        return Moments()
    centred = np.concatenate([pooled[labels == c] - mean.values for c, mean in reported.items()])
    scatter = Scatter.of(centred, patients_in(site.groups[np.isin(labels, list(reported))]))
    return Moments(corrected=(labels != site.labels.given).any(), means=reported, scatter=scatter)


@Step
def personalise(site: Site[TrainingSettings], request: HeadRequest) -> HeadEvaluations:
    """Move the shared class means towards the site's own, and keep that model at the site."""
    own = site.working(_OwnMeans).by_class
    halfway = site.settings.personal_scans
    classes = site.settings.classes or []
    weights = with_head(request.weights, mahalanobis.ClassGaussians(**request.geometry).head(own, halfway))
    moved = {classes[c]: round(n / (n + halfway), 6) for c, (n, _) in own.items()}
    notes = {"personal": True, "site": site.name, "personalised": moved}
    site.keep_model(whole_model(site, weights), request.head_kind, notes)
    personal = request.model_copy(update={"weights": weights})
    return HeadEvaluations(shared=held_back_table(site, request), personal=held_back_table(site, personal))


STEPS = (report_moments, personalise)


@dataclass(frozen=True)
class Heads:
    """The shared class Gaussians, the class means that each site reported, and the setting `personal_scans`."""

    gaussians: mahalanobis.ClassGaussians
    sites: dict[str, mahalanobis.ClassMeans]
    personal_scans: float


def fit_heads(federation: Federation, state: State) -> Heads | None:
    """Pool the sites' moments. A noisy site with no label corrected counts only for a class that others lack."""
    settings = federation.settings
    assert isinstance(settings, TrainingSettings)
    replies = federation.ask_all(report_moments, scored_model(federation, state))
    sites: dict[str, mahalanobis.ClassMeans] = {
        site: {c: (mean.count, mean.values) for c, mean in reply.means.items()} for site, reply in replies.items()
    }
    scatters = {site: reply.scatter for site, reply in replies.items() if reply.scatter and reply.means}
    trusted = [site for site in scatters if site not in state.sites("noisy") or replies[site].corrected]
    covered = {c for site in trusted for c in sites[site]}
    used = [site for site in scatters if site in trusted or sites[site].keys() - covered]
    if len({c for site in used for c in sites[site]}) < 2:
        state.note(
            "The model keeps its own head, since the sites reported fewer than two classes for a Mahalanobis one. "
            "A class needs 'min_class_count' patients at a site that sends 'head_statistics'."
        )
        return None
    scatter = np.sum([scatters[site].matrix() for site in used], axis=0)
    counts, means, covariance = mahalanobis.pool([sites[site] for site in used], scatter, len(federation.classes))
    for c in np.flatnonzero(counts == 0):
        state.note(f"No site could report {federation.classes[c]}, so the Mahalanobis head never predicts it.")
    if np.trace(covariance) < 1e-12:
        state.note("The backbone gives every scan of a class the same features, so its head cannot be trusted.")
    widths = stage_widths(settings.backbone, settings.image_size)
    scales = mahalanobis.stage_scales(counts, means, covariance, widths)
    gaussians = mahalanobis.class_gaussians(counts, means, covariance, scales, settings.head_ridge)
    return Heads(gaussians, sites, settings.personal_scans)


def install_heads(federation: Federation, state: State, heads: Heads) -> dict[str, HeadEvaluations]:
    """Put the shared head on the model, and have each site make its own."""
    state.weights = with_head(state.weights, heads.gaussians.head())
    state.head_kind = MahalanobisHead.kind
    request = HeadRequest(**dict(scored_model(federation, state)), geometry=vars(heads.gaussians))
    return federation.ask(personalise, dict.fromkeys(heads.sites, request))
