"""A training run's own evaluation, at a site: on its held-back patients, or on those left out of the fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from octfl.data.records import Scan
from octfl.evaluation.cases import Answers, answers_by_case
from octfl.evaluation.tally import Rubric
from octfl.federation.client.scoring import ScoredModel, held_back_answers, pooled_classes, tuning_answers
from octfl.federation.client.site import Site
from octfl.federation.evaluation.client import enrol
from octfl.federation.evaluation.messages import Enrolment
from octfl.federation.protocol.records import Record
from octfl.federation.step import MaskedStep
from octfl.models.referral import Referral
from octfl.models.volume_rule import VolumeRule


@dataclass(frozen=True)
class LeftOut:
    """The answers for training patients by a model that had not seen them.

    Attributes:
        recorded: Against the recorded labels and people's decisions.
        edited: Against the labels in force.
        scans: Those that the answers were made from.
    """

    recorded: Answers
    edited: Answers
    scans: list[Scan]


def keep_left_out(site: Site[Any], probabilities: np.ndarray, numbers: np.ndarray, rule: VolumeRule | None) -> Answers:
    """Keep the left-out probabilities of the scans of those `numbers`, and return their `recorded` answers."""
    labels = site.labels
    recorded, edited = (
        answers_by_case(probabilities, kind[numbers], labels.cases[numbers], site.groups[numbers], rule)
        for kind in (labels.given, labels.current)
    )
    site.set_working(LeftOut(recorded, edited, [site.scans[i] for i in numbers]))
    return recorded


class Judging(Record):
    """The final model's rule for referral, and the model itself if the sites are to score their held-back patients."""

    referral: Referral | None
    model: ScoredModel | None


class Ready(Record):
    """The number of sites that have done the step."""

    sites: int = 1


@MaskedStep
def score_tuning_patients(site: Site[Any], request: ScoredModel) -> Ready:
    """Score the patients that were set aside for the threshold. No method edits their labels."""
    answers = tuning_answers(site, request)
    site.set_working(LeftOut(answers, answers, site.held_back_scans))
    return Ready()


@MaskedStep
def enrol_unseen(site: Site[Any], request: Judging) -> Enrolment:
    """Begin the run's evaluation."""
    rubric = Rubric(site.settings.classes, site.settings.classes, request.referral)
    if request.model:
        answers = held_back_answers(site, request.model)
        withheld = pooled_classes(site, answers, held_back=True)
        offered = int((~site.tuning).sum())
        return enrol(site, [answers], [rubric], site.held_back_scans, offered=offered, withheld=withheld)
    left_out = site.working(LeftOut)
    withheld = pooled_classes(site, left_out.recorded, held_back=False)
    return enrol(site, [left_out.recorded], [rubric], left_out.scans, offered=len(left_out.scans), withheld=withheld)


STEPS = (score_tuning_patients, enrol_unseen)
