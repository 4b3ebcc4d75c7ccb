"""The site's steps in fitting the model of `concord-fast`. They follow the label check's, in the same round."""

from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.federation.client.counting import count_answers
from octfl.federation.client.site import Site
from octfl.federation.client.whole_cases import predicted
from octfl.federation.privacy.gate import Aggregate, PerSite, Shape
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.step import Step
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.calibration import derivatives
from octfl.methods.label_check.client import FIT
from octfl.methods.label_check.edits import BELIEF
from octfl.methods.label_check.local_fit import LocalFit
from octfl.methods.label_check.slices import training_targets

_LEAST_WEIGHT = 0.05


class Head(Record):
    """B, (D, C), summed over all sites, and the calibration's M."""

    sums: np.ndarray
    matrix: np.ndarray


class LeftOut(Record):
    """The model's answers for a site's scans, each without its own patient.

    Attributes:
        doubt: The histogram of the odds against the likeliest class.
        counts: The answers against the labels in force.
    """

    doubt: Annotated[Aggregate | None, Shape(m.BINS)] = None
    counts: Annotated[SiteCounts, PerSite]


@Step
def sum_targets(site: Site[FastSettings], request: Empty) -> m.Fit:
    """Report the site's share of B, under the targets in force.

    Under `review`, a doubtful scan keeps its label and counts for less, and so does a slice that does not show its
    case's label. The rest of its weight goes to the site's class shares, which say nothing about it, so that the sums
    still add up to what they did in the check.
    """
    fit: LocalFit = site.scratch[FIT]
    scans, labels = fit.scans, site.labels
    targets, belief = (values[scans.numbers].astype(np.float64) for values in training_targets(site))
    if labels.awaits_review and BELIEF in site.scratch:
        belief *= np.where(labels.decided, 1, site.scratch[BELIEF].clip(_LEAST_WEIGHT))[scans.numbers]
    shares = np.average(targets, axis=0, weights=scans.weights * belief)
    reportable = scans.reportable(blended := belief[:, None] * targets + (1 - belief[:, None]) * shares)
    sent = fit.ridge.sums(reportable)
    site.scratch |= {"targets": targets, "belief": belief, "blended": blended, "sent": sent, "scores": None}
    return m.Fit(sums=scans.by_class(sent.T, reportable))


def _left_out_scores(site: Site[FastSettings], head: Head) -> np.ndarray:
    """The scores depend on B alone, which stays the same until `sum_targets` is asked again."""
    scratch = site.scratch
    if scratch["scores"] is None:
        scratch["scores"] = scratch[FIT].ridge.scores(head.sums - scratch["sent"], scratch["blended"])
    return scratch["scores"]


@Step
def calibrate_model(site: Site[FastSettings], request: Head) -> m.Derivatives:
    """Report the derivatives of the calibration's loss, with no bias of the site's own."""
    scans = site.scratch[FIT].scans
    weights, targets = scans.weights * scans.shared * site.scratch["belief"], site.scratch["targets"]
    terms = derivatives(_left_out_scores(site, request), request.matrix, np.zeros(site.classes), targets, weights)
    return scans.share_derivatives(*terms)


@Step
def score_left_out(site: Site[FastSettings], request: Head) -> LeftOut:
    """Report how sure the model is of patients whom it has not seen, and how often it gives their label."""
    scans = site.scratch[FIT].scans
    p = softmax(logits := _left_out_scores(site, request) @ request.matrix, axis=1)
    predictions = predicted(site, logits, site.labels.cases[scans.numbers])
    odds = 1 / p[scans.shared].max(axis=1) - 1
    labels = site.labels.current[scans.numbers]
    return LeftOut(
        doubt=scans.aggregate(np.bincount(m.bin_of(odds), minlength=m.BINS)),
        counts=count_answers(site, labels, predictions, held_back=False, groups=scans.groups),
    )
