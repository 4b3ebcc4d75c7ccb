"""The steps by which a site scores the shared model. Each case counts once, whatever its number of slices."""

from typing import Annotated, Any

import numpy as np

from octfl.audit.proposal import NO_LABEL
from octfl.evaluation.cases import Answers, answers_by_case
from octfl.federation.client.patients import patients_by_class, patients_in
from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Sha256
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.protocol.statistics import Aggregate, CountTable, PerSite, Shape
from octfl.federation.step import Step
from octfl.models.backbones import Classifier
from octfl.models.frozen import with_trunk
from octfl.models.heads import HEADS
from octfl.models.volume_rule import VolumeRule
from octfl.training.device import Images
from octfl.training.loop import probabilities


class EncoderOffer(Record):
    """The hash of a frozen encoder, with its weights only if the site has said that it lacks them."""

    sha256: Sha256
    weights: dict[str, np.ndarray] = {}


class EncoderStatus(Record):
    """Whether the site holds that encoder."""

    held: Annotated[bool, PerSite]


class ScoredModel(Record):
    """A model to score.

    Attributes:
        weights: The trainable tensors.
        encoder: The hash of the frozen encoder that completes them, if there is one.
        rule: How the model answers for a whole case, if not by the mean of its slices.
    """

    weights: dict[str, np.ndarray]
    head_kind: str
    encoder: Sha256 | None = None
    rule: VolumeRule | None = None


class Evaluation(Record):
    """The confusion matrix of the held-back cases, by label (rows) and prediction (columns)."""

    table: Annotated[CountTable, Shape("classes", "classes")]


def network_for(site: Site[Any], model: ScoredModel) -> Classifier:
    """The network that holds a request's model, with the frozen encoder that the site was given earlier."""
    trunk = site.embed.trunks[model.encoder] if model.encoder else {}
    return site.model(with_trunk(trunk, model.weights), head=HEADS[model.head_kind])


def _probabilities(site: Site[Any], model: ScoredModel, images: Images) -> np.ndarray:
    if not len(images):
        return np.empty((0, site.classes))
    return probabilities(network_for(site, model), images, site.compute)


def _set_aside_answers(site: Site[Any], model: ScoredModel, chosen: np.ndarray) -> Answers:
    """The answers for a mask of the scans that the method does not see."""
    labels = np.where(chosen, site.labels.held_back, NO_LABEL)
    if model.encoder and len(labels):  # its features are cached, so all of a run's scores take one pass
        weights = with_trunk(site.embed.trunks[model.encoder], model.weights)
        by_scan = site.embed_held_back.classify(site.settings.network, weights, HEADS[model.head_kind], site.classes)
    else:
        by_scan = _probabilities(site, model, site.held_back)
    return answers_by_case(by_scan, labels, site.labels.held_back_cases, site.held_back_groups, model.rule)


def held_back_answers(site: Site[Any], model: ScoredModel) -> Answers:
    """A model's answers for the site's test set."""
    return _set_aside_answers(site, model, ~site.tuning)


def tuning_answers(site: Site[Any], model: ScoredModel) -> Answers:
    """A model's answers for the patients that are set aside for the threshold for referral."""
    return _set_aside_answers(site, model, site.tuning)


def held_back_table(site: Site[Any], model: ScoredModel) -> Evaluation:
    """Score a model against the labels of the held-back scans, which no method edits."""
    answers = held_back_answers(site, model)
    patients = patients_by_class(answers.labels, answers.patients, site.classes)
    return Evaluation(table=CountTable(rows=answers.confusion(), patients=patients))


def pooled_classes(site: Site[Any], answers: Answers, *, held_back: bool) -> np.ndarray:
    """Shape (C,). The classes that the site's own score shows only together.

    They are those of too few patients to report. If the pool is too small as well, the next smallest class joins it
    (complementary suppression), so that the score covers every case and no subtraction gives a small class's. That
    cannot be done for held-back cases, whose rows each evaluation has already sent.
    """
    patients = patients_by_class(answers.labels, answers.patients, site.classes)
    pooled = patients < site.min_class_count
    if not held_back and 0 < patients_in(answers.patients[pooled[answers.labels]]) < site.min_class_count:
        next_smallest = np.where(pooled, np.inf, patients).argmin()
        pooled[next_smallest] = True
    return pooled


def count_cases(site: Site[Any], answers: Answers, *, held_back: bool) -> SiteCounts:
    """Count a model's answers, in such a way that the gate's withholding cannot bias the site's score."""
    rows = answers.confusion()
    class_sizes = rows.sum(axis=1)
    patients = patients_by_class(answers.labels, answers.patients, site.classes)
    pooled = pooled_classes(site, answers, held_back=held_back)
    return SiteCounts(
        held_back=held_back,
        scans=class_sizes.sum(),
        eyes=answers.eyes,
        table=CountTable(rows=np.where(pooled[:, None], 0, rows), patients=patients),
        rest=Aggregate(
            count=class_sizes[pooled].sum(),
            values=rows.diagonal()[pooled].sum(keepdims=True),
            patients=patients_in(answers.patients[pooled[answers.labels]]),
        ),
    )


@Step
def hold_encoder(site: Site[Any], request: EncoderOffer) -> EncoderStatus:
    """Keep the frozen encoder, if the request carries it, and say whether the site holds it."""
    if request.weights:
        site.embed.store_trunk(request.weights)
    return EncoderStatus(held=site.embed.recall_trunk(request.sha256))


@Step
def evaluate(site: Site[Any], request: ScoredModel) -> Evaluation:
    """Score the shared model on the held-back scans."""
    return held_back_table(site, request)


@Step
def score_site(site: Site[Any], request: ScoredModel) -> SiteCounts:
    """Score the final model on the held-back scans or, without enough, on the training scans.

    The score is against recorded labels and people's decisions. The method's edits would only agree with its model.
    """
    labels = site.labels
    held_back_patients = patients_in(site.held_back_groups[(labels.held_back != NO_LABEL) & ~site.tuning])
    if held_back_patients >= site.min_class_count:
        return count_cases(site, held_back_answers(site, request), held_back=True)
    by_scan = _probabilities(site, request, site.images)
    answers = answers_by_case(by_scan, labels.given, labels.cases, site.groups, request.rule)
    return count_cases(site, answers, held_back=False)


STEPS = (hold_encoder, evaluate, score_site)
