"""The site's steps in refitting `concord-fast` with unlabelled scans. All but the last follow `sum_targets`' round."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.audit.grading import GRADING_RANK
from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step, also_without_labels
from octfl.methods.concord.fast.client import Head
from octfl.methods.concord.fast.guessing import GUESS_WEIGHT, grading_order, surest
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.client import FIT
from octfl.methods.label_check.ridge import LeavePatientOut, ridge_inverse, second_moments, standardised
from octfl.methods.label_check.scans import Scans

_KEY = "unlabelled scans"
_MOST_LISTED = 200
_PROPOSED = "It has no label, and looks like other patients' scans of this class."
_LISTED = "It has no label, and the model is unsure of it or has seen none like it, so grading it would help."


class Count(Record):
    """The number of unlabelled scans."""

    scans: int


class FirstFit(Model):
    """The trunk's weights, and the fit to the labelled scans: its standardisation, Σ w·xxᵀ and B.

    A scan is unlike the labelled ones if its leverage is more than `unfamiliar_above`.
    """

    mean: np.ndarray
    scale: np.ndarray
    moments: np.ndarray
    sums: np.ndarray
    unfamiliar_above: float


class Leverage(Record):
    """The histogram of the leverage of all scans in the fit."""

    histogram: Annotated[Aggregate | None, Shape(m.BINS)] = None


class Calibrated(Record):
    """The calibration's M, (C, C)."""

    matrix: np.ndarray


class Offer(Calibrated):
    """With M, the finished model's hash, and the numbers of the classes that it has not learnt."""

    model: str
    unlearnt: list[int]


class Guesses(Record):
    """The numbers of the unlabelled scans, which are like labelled ones, and their scores without their own patient."""

    numbers: np.ndarray
    familiar: np.ndarray
    scores: np.ndarray


@dataclass
class _Local:
    """A site's labelled and unlabelled scans together. The arrays have a row for each.

    Attributes:
        numbers: Their places among all of the site's scans.
        bare: The rows without a label.
        familiar: For each of those, whether it is like the labelled scans.
        checked: The rows that the label check saw.
        added: The rows that are in no sum so far: those without a label, and those of classes too small to report.
        scans: The same rows. They pass the gate by themselves, as they are the difference from the earlier sums.
        moments: Σ w·xxᵀ, with the site's exact share, and without the sum over all sites' added rows.
        sent: The added rows' share of B, as it left the site.
    """

    numbers: np.ndarray
    bare: np.ndarray
    familiar: np.ndarray
    checked: np.ndarray
    added: np.ndarray
    scans: Scans
    x: np.ndarray
    weights: np.ndarray
    targets: np.ndarray
    scores: np.ndarray
    moments: np.ndarray
    sent: np.ndarray | float = 0
    ridge: LeavePatientOut | None = None


@also_without_labels
@Step
def count_unlabelled(site: Site[FastSettings], request: Empty) -> Count:
    """Count the unlabelled scans. Where no site has any, the other steps are spared."""
    return Count(scans=len(site.unlabelled()))


@also_without_labels
@Step
def embed_unlabelled(site: Site[FastSettings], request: FirstFit) -> m.Products:
    """Score the unlabelled scans with the first fit, and report as much of their second moments as may leave."""
    fit, unlabelled = site.scratch.get(FIT), site.unlabelled()
    numbers = np.union1d(np.flatnonzero(site.labels.given != NO_LABEL), unlabelled)
    x = standardised(site.embed(site.settings.check_backbone, request.weights, numbers), request.mean, request.scale)
    targets, weights = site.labels.targets()[numbers].astype(np.float64), np.zeros(len(numbers))
    checked, added = np.searchsorted(numbers, fit.scans.numbers if fit else []), np.arange(len(numbers))
    if fit:
        targets[checked], weights[checked] = site.scratch["blended"], fit.scans.weights
        added = np.setdiff1d(added, checked[fit.scans.shared])
    scans = Scans.of(site, numbers[added], np.zeros(len(added), dtype=np.int64))
    scans.weights[np.isin(scans.numbers, unlabelled)] *= GUESS_WEIGHT
    weights[added] = scans.weights
    scatter = scans.share_moments(x[added])[1]
    moments = (fit.others if fit else request.moments) + second_moments(x, weights)
    moments -= scatter.matrix() if scatter else 0
    bare, inverse = np.searchsorted(numbers, unlabelled), ridge_inverse(request.moments, x.dtype)
    scores = x @ (inverse @ request.sums.astype(x.dtype))
    familiar = (
        np.einsum("nd,nd->n", x[bare] @ (fit.ridge.inverse if fit else inverse), x[bare]) <= request.unfamiliar_above
    )
    site.scratch[_KEY] = _Local(numbers, bare, familiar, checked, added, scans, x, weights, targets, scores, moments)
    return m.Products(scatter=scatter)


@also_without_labels
@Step
def pool_unlabelled(site: Site[FastSettings], request: m.Pooled) -> Leverage:
    """Add all sites' new moments, and prepare the scores that leave each patient out."""
    local: _Local = site.scratch[_KEY]
    groups = np.unique(site.groups[local.numbers], return_inverse=True)[1]
    local.ridge = LeavePatientOut(local.x, groups, local.weights, local.moments + request.moments)
    rows = np.delete(np.arange(len(groups)), local.added[~local.scans.shared])
    counts = np.bincount(m.bin_of(local.ridge.leverage[rows]), minlength=m.BINS)
    return Leverage(histogram=Aggregate(count=len(rows), values=counts, patients=patients_in(groups[rows])))


@also_without_labels
@Step
def sum_guesses(site: Site[FastSettings], request: Calibrated) -> m.Fit:
    """Take the unlabelled scans' latest probabilities as their targets, and report the added scans' share of B.

    Unsure scans count too, so every refit's sums cover the same scans, and the second moments are sent only once.
    """
    local: _Local = site.scratch[_KEY]
    local.targets[local.bare] = softmax(local.scores[local.bare] @ request.matrix, axis=1)
    reportable, rows = local.scans.reportable(local.targets[local.added]), np.zeros_like(local.targets)
    rows[local.added] = reportable
    assert local.ridge
    local.sent = sent = local.ridge.sums(rows)
    return m.Fit(sums=local.scans.by_class(sent.T, reportable))


@also_without_labels
@Step
def score_guesses(site: Site[FastSettings], request: Head) -> Empty:
    """Score every scan without its patient, so that no guess vouches for itself. The calibration uses these too."""
    local: _Local = site.scratch[_KEY]
    assert local.ridge
    local.scores = local.ridge.scores(request.sums - local.sent - site.scratch.get("sent", 0), local.targets)
    site.scratch["scores"] = local.scores[local.checked]
    site.remember(
        _KEY, Guesses(numbers=local.numbers[local.bare], familiar=local.familiar, scores=local.scores[local.bare])
    )
    return Empty()


@also_without_labels
@Step
def offer_guesses(site: Site[FastSettings], request: Offer) -> Empty:
    """Propose the surest labels, and list the scans worth grading. Under every policy, only a person applies them."""
    if not (guesses := site.recall(_KEY, Guesses)):
        return Empty()
    waiting = np.isin(guesses.numbers, site.unlabelled())
    numbers, p = guesses.numbers[waiting], softmax(guesses.scores[waiting] @ request.matrix, axis=1)
    sure = surest(p, site.groups[numbers], guesses.familiar[waiting])
    listed = grading_order(p, site.groups[numbers], sure)[: min(len(p) - len(sure), _MOST_LISTED)]
    labels, suspects = site.labels.given.copy(), np.full_like(site.labels.given, NO_LABEL)
    labels[numbers[sure]], suspects[numbers[listed]] = p[sure].argmax(axis=1), p[listed].argmax(axis=1)
    confidence, rank = np.full((2, len(labels)), np.nan)
    confidence[numbers], rank[numbers[listed]] = p.max(axis=1), np.arange(len(listed)) + 1
    names = ", ".join((site.settings.classes or [])[c] for c in request.unlearnt)
    proposed = _PROPOSED + (f" The model has not learnt {names}, and cannot rule that out." if names else "")
    reasons = [proposed if suspect == NO_LABEL else _LISTED for suspect in suspects]
    scores = {"confidence": confidence, GRADING_RANK: rank}
    site.labels.offer(Proposal(labels, reasons, scores, request.model, suspects))
    return Empty()


STEPS = (count_unlabelled, embed_unlabelled, pool_unlabelled, sum_guesses, score_guesses, offer_guesses)
