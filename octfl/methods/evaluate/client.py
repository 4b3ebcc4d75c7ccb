"""The site's step of `evaluate`: scoring stored models on the patients that they have not seen."""

from dataclasses import replace
from itertools import compress
from typing import Annotated

import numpy as np
from pydantic import Field

from octfl.audit.proposal import NO_LABEL
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.records import Preparation, Scan
from octfl.evaluation.cases import answers_by_case
from octfl.evaluation.tally import Rubric
from octfl.federation.client.scoring import ScoredModel
from octfl.federation.client.site import Site
from octfl.federation.evaluation.client import enrol
from octfl.federation.evaluation.messages import Enrolment
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import PerSite
from octfl.federation.settings import RUN_ID, RunSettings
from octfl.federation.step import MaskedStep
from octfl.methods.evaluate.settings import EvaluateSettings
from octfl.models.frozen import with_trunk
from octfl.models.heads import HEADS, LogisticHead, RidgeHead
from octfl.models.referral import Referral
from octfl.models.weights import network_of
from octfl.training.loop import probabilities


class StoredModel(ScoredModel):
    """A stored model.

    Attributes:
        classes: Its own, in the run's spelling.
        runs: The run that made it, and then any that it went on from.
        sites: The sites of the run that made it.
    """

    backbone: str = Field(pattern=r"^(frozen:)?(timm:)?[a-z0-9_.-]+$")
    preparation: Preparation
    classes: list[str]
    referral: Referral | None
    runs: list[Annotated[str, Field(pattern=RUN_ID)]]
    sites: list[str]

    def rubric(self, settings: RunSettings) -> Rubric:
        """What it is judged by, in a run with those settings."""
        return Rubric(settings.classes or [], self.classes, self.referral, settings.mapping)


class StoredModels(Record):
    """The model to score, and then any that it is compared with."""

    models: list[StoredModel] = Field(min_length=1, max_length=2)


class Scored(Enrolment):
    """A site's enrolment.

    Attributes:
        trained: Whether a model was trained on its patients, so that it scores only those that it holds back.
        lacks_record: Whether a model names the site, which has no record of that run. It then scores nobody.
    """

    trained: Annotated[bool, PerSite]
    lacks_record: Annotated[bool, PerSite]


def _probabilities(site: Site[EvaluateSettings], model: StoredModel, scans: list[Scan]) -> np.ndarray:
    """Shape (N, C), over the model's own classes, as prediction gives them."""
    if not scans:
        return np.empty((0, len(model.classes)))
    embed = replace(site.embed, scans=scans)
    head = HEADS[model.head_kind]
    weights = with_trunk(embed.trunks[model.encoder] if model.encoder else {}, model.weights)
    if head in (RidgeHead, LogisticHead):  # they read the trunk's features, which are cached
        return embed.classify(model.backbone, weights, head, len(model.classes))
    prepare_scans(embed.folder, scans, embed.cache, model.preparation)
    network = embed.compute.place(network_of(model.backbone, len(model.classes), weights, head))
    return probabilities(network, prepared_images(embed.cache, model.preparation, scans), embed.compute)


def _lacks_record(site: Site[EvaluateSettings], model: StoredModel) -> bool:
    return site.name in model.sites and site.trained_on(model.runs[0]) is None


def _reference_labels(site: Site[EvaluateSettings], rubric: Rubric) -> np.ndarray:
    """The given labels of the training scans and then the held-back ones. A coarse label has its own number."""
    labels = np.concatenate([site.labels.given, site.labels.held_back])
    allowed = np.concatenate([site.labels.allowed, site.labels.held_back_allowed])
    for number in np.flatnonzero(rubric.coarse):
        labels[(allowed == rubric.allowed[number]).all(axis=1)] = number
    return labels


@MaskedStep
def score_models(site: Site[EvaluateSettings], request: StoredModels) -> Scored:
    """Score the models against the recorded labels and people's decisions, all on the same cases."""
    scans = [*site.scans, *site.held_back_scans]
    seen = np.zeros(len(scans), dtype=bool)
    for run in {run for model in request.models for run in model.runs}:
        trained_on = site.trained_on(run)
        if trained_on is not None:
            seen |= trained_on
    is_held_back = np.arange(len(scans)) >= len(site.scans)
    lacks_record = any(_lacks_record(site, model) for model in request.models)
    offered = ~seen & (is_held_back | ~seen.any()) & (not lacks_record)

    rubrics = [model.rubric(site.settings) for model in request.models]
    labels = _reference_labels(site, rubrics[0])
    cases = np.concatenate([site.labels.cases, site.labels.held_back_cases])
    groups = np.concatenate([site.groups, site.held_back_groups])
    chosen = offered & (labels != NO_LABEL)
    chosen_scans = list(compress(scans, chosen))
    answers = []
    for model, rubric in zip(request.models, rubrics, strict=True):
        by_scan = _probabilities(site, model, chosen_scans)
        by_case = answers_by_case(by_scan, labels[chosen], cases[chosen], groups[chosen], model.rule)
        answers.append(replace(by_case, probabilities=rubric.widened(by_case.probabilities)))
    enrolment = enrol(site, answers, rubrics, chosen_scans, offered=int(offered.sum()))
    return Scored(**dict(enrolment), trained=bool(seen.any()), lacks_record=lacks_record)
