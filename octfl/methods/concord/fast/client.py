"""The site's steps in fitting the model of `concord-fast`. They use the label check's ridge fit, in the same round."""

from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.federation.client.scoring import count_cases
from octfl.federation.client.site import Site
from octfl.federation.evaluation.left_out import keep_left_out
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.protocol.statistics import Aggregate, PerSite, Shape, SizedRequest
from octfl.federation.step import MaskedStep
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.label_check.edits import LabelProbabilities
from octfl.methods.label_check.slices import training_targets
from octfl.methods.ridge.histograms import BINS, histogram_of
from octfl.methods.ridge.messages import ClassSums, Solution
from octfl.methods.ridge.site_fit import CalibrationData, SiteFit
from octfl.models.volume_rule import VolumeRule

_LEAST_RELIABILITY = 0.05


class Scoring(Record):
    """The finished fit, and the rule by which it answers for a whole volume."""

    solution: Solution
    rule: VolumeRule | None


class LeftOutScores(Record):
    """How the model does on a site's scans, each scored without its own patient.

    Attributes:
        odds: The histogram of the odds against the predicted class.
        counts: The predictions against the labels in force.
    """

    odds: Annotated[Aggregate | None, Shape(BINS)] = None
    counts: Annotated[SiteCounts, PerSite]


@MaskedStep
def sum_targets(site: Site[FastSettings], request: SizedRequest) -> ClassSums:
    """Report the class sums under the targets in force.

    A target counts by its reliability, which is low for a slice that does not show its case's label, and for a
    doubtful label that awaits review. The rest of the scan's weight goes to the site's class shares. They say nothing
    about the scan, and the sums over all classes stay what they were in the check, so their difference leaks nothing.
    """
    fit = site.working(SiteFit)
    numbers = fit.scans.numbers
    all_targets, all_weights = training_targets(site)
    targets = all_targets[numbers].astype(np.float64)
    reliability = all_weights[numbers].astype(np.float64)
    if site.labels.awaits_review and site.has_working(LabelProbabilities):
        probabilities = site.working(LabelProbabilities).values.clip(_LEAST_RELIABILITY)
        reliability *= np.where(site.labels.decided, 1, probabilities)[numbers]
    weights = fit.scans.weights * reliability
    class_shares = np.average(targets, axis=0, weights=weights)
    blended = reliability[:, None] * targets + (1 - reliability[:, None]) * class_shares
    return fit.set_targets(blended, CalibrationData(targets, weights, biases=np.zeros(site.classes)))


@MaskedStep
def score_left_out(site: Site[FastSettings], request: Scoring) -> LeftOutScores:
    """Report how sure the model is of patients whom it has not seen, and how often it predicts their label."""
    fit = site.working(SiteFit)
    scans = fit.scans
    probabilities = softmax(fit.kept_scores(request.solution.sums()) @ request.solution.matrix, axis=1)
    odds = 1 / probabilities[scans.shared].max(axis=1) - 1
    answers = keep_left_out(site, probabilities, scans.numbers, request.rule)
    return LeftOutScores(odds=scans.aggregate(histogram_of(odds)), counts=count_cases(site, answers, held_back=False))


STEPS = (sum_targets, score_left_out)
