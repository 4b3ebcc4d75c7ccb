"""What each site gains from the federation. A site works that out from its own sums and the total."""

from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.audit.proposal import NO_LABEL
from octfl.evaluation.cases import answers_by_case
from octfl.evaluation.scores import Gain
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, PerSite, Shape
from octfl.federation.step import Step
from octfl.methods.concord.fast.client import Scoring
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.ridge.regression import CONSTANT, LeavePatientOut, ridge_inverse, second_moments
from octfl.methods.ridge.server import FederatedRidge
from octfl.methods.ridge.site_fit import SiteFit


class RightAnswers(Record):
    """How many of a site's cases get their recorded label: alone, federated, and with the site left out."""

    right: Annotated[Aggregate | None, Shape(3), PerSite]


def _centred(rows: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Move the origin of features, or of sums of them, to their `mean`. Otherwise it would tell of all sites' scans."""
    shift = np.append(mean[:-1] / CONSTANT, 0).astype(rows.dtype)
    return rows - rows[:, -1:] * shift


def _scores_alone(fit: SiteFit, labels: np.ndarray) -> np.ndarray:
    """Each patient's scores under a fit to the site's other patients, whose labels no check has corrected."""
    scans = fit.scans
    x = _centred(fit.x, np.average(fit.x, axis=0, weights=scans.weights))
    own = LeavePatientOut(x, scans.groups, scans.weights, second_moments(x, scans.weights))
    recorded = np.eye(fit.summed.targets.shape[1])[labels]
    targets = np.where((labels == NO_LABEL)[:, None], fit.summed.targets, recorded)
    return own.scores(np.zeros_like(fit.summed.sent), targets)


def _scores_by_the_others(fit: SiteFit, sums: np.ndarray) -> np.ndarray:
    mean = CONSTANT * fit.other_moments[-1] / max(fit.other_moments[-1, -1], 1)
    moments = _centred(_centred(fit.other_moments, mean).T, mean)
    class_sums = _centred((sums - fit.summed.sent).T, mean).T
    return _centred(fit.x, mean) @ (ridge_inverse(moments, fit.x.dtype) @ class_sums)


@Step
def score_gain(site: Site[FastSettings], request: Scoring) -> RightAnswers:
    """Score three fits on the site's cases. None has seen a case's patient."""
    fit = site.working(SiteFit)
    numbers = fit.scans.numbers
    labels = site.labels.given[numbers]
    sums = request.solution.sums()
    right = []
    for scores in (_scores_alone(fit, labels), fit.kept_scores(sums), _scores_by_the_others(fit, sums)):
        probabilities = softmax(scores @ request.solution.matrix, axis=1)
        answers = answers_by_case(probabilities, labels, site.labels.cases[numbers], fit.scans.groups, request.rule)
        right.append(answers.correct.sum())
    counts = Aggregate(count=len(answers.labels), values=np.array(right), patients=patients_in(answers.patients))
    return RightAnswers(right=counts)


def gains(ridge: FederatedRidge, request: Scoring) -> dict[str, Gain]:
    """Ask each site of a fit to the labelled scans what it gains. One with too few patients does not say."""
    sites = ridge.cohort.sites
    if len(sites) < 2:
        return {}
    found = {}
    for site, reply in ridge.cohort.federation.ask_optional(score_gain, dict.fromkeys(sites, request)).items():
        if reply.right and reply.right.count:
            alone, federated, left_out = reply.right.values / reply.right.count
            found[site] = Gain(samples=round(reply.right.count), alone=alone, federated=federated, left_out=left_out)
    return found
