"""The site's steps in refitting `concord-fast` with unlabelled scans.

The refit is a second ridge fit, over the labelled and the unlabelled scans together. Its sums cover only the *added*
scans, which are in no sum so far: those without a label, and those of classes too small to report. The coordinator
adds them to the first fit's. Sites without labels take part, so the refit has steps of its own.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from octfl.audit.grading import GRADING_RANK
from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model, Sha256
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import SizedRequest, from_triangle
from octfl.federation.step import MaskedStep, Step, also_without_labels
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.concord.unlabelled.ranking import grading_order, surest
from octfl.methods.ridge.messages import (
    ClassSums,
    Distances,
    Pooled,
    PooledMoments,
    SecondMoments,
    Solution,
    Standardisation,
    opened,
)
from octfl.methods.ridge.regression import leverage, patient_weights, ridge_inverse
from octfl.methods.ridge.scans import FitScans, renumbered
from octfl.methods.ridge.site_fit import SiteFit, SummedTargets

GUESS_WEIGHT = 0.1
"""The weight of an unlabelled scan, relative to a labelled one. At full weight, guesses swamp the rare classes."""
_MEMORY_KEY = "unlabelled scans"  # stored in saved rounds
_MOST_LISTED = 200
_PROPOSED = "It has no label, and looks like other patients' scans of this class."
_LISTED = "It has no label, and the model is unsure of it or has seen none like it, so grading it would help."


class UnlabelledCount(Record):
    """The number of unlabelled scans."""

    scans: int


class FirstFit(Standardisation):
    """The fit to the labelled scans.

    Attributes:
        trunk: The hash of the trunk's weights, which the site already holds.
        moments: The triangles that add up to Σ w·xxᵀ.
        unfamiliar_above: The leverage above which a scan is unlike the labelled ones.
    """

    trunk: Sha256
    moments: list[Pooled]
    solution: Solution
    unfamiliar_above: float


class Calibration(SizedRequest):
    """The calibration matrix M, (C, C)."""

    matrix: np.ndarray


class Offer(Record):
    """The finished model's calibration matrix and hash, and the numbers of the classes that it has not learnt."""

    matrix: np.ndarray
    model: str
    unlearnt: list[int]


class Guesses(Record):
    """The numbers of a site's unlabelled scans, whether each is like the labelled ones, and its left-out scores."""

    numbers: np.ndarray
    familiar: np.ndarray
    scores: np.ndarray


@dataclass
class _Refit:
    """A site's state in the refit, over its N labelled and unlabelled scans.

    Attributes:
        fit: The second ridge fit, whose shared scans are the added ones.
        first: The fit to the labelled scans, at a site that has one.
        first_moments: The first fit's Σ w·xxᵀ without this site's share.
        first_rows: The rows that are in the first fit.
        unlabelled_rows: The rows without a label.
        familiar: For each of those, whether it is like the labelled scans.
        targets: Shape (N, C). The latest targets.
        scores: Shape (N, C). The latest scores.
        summed: The added scans' share of B under those targets.
    """

    fit: SiteFit
    first: SiteFit | None
    first_moments: np.ndarray
    first_rows: np.ndarray
    unlabelled_rows: np.ndarray
    familiar: np.ndarray
    targets: np.ndarray
    scores: np.ndarray
    summed: SummedTargets | None = None


def _refit_scans(site: Site[FastSettings], first: FitScans | None) -> FitScans:
    """All scans of the refit. The added ones are shared if they have enough patients by themselves."""
    unlabelled = site.unlabelled()
    numbers = np.union1d(np.flatnonzero(site.labels.allowed.any(axis=1)), unlabelled)
    groups = renumbered(site.groups[numbers])
    weights = np.zeros(len(numbers))
    added = np.ones(len(numbers), dtype=bool)
    if first:
        already_summed = np.searchsorted(numbers, first.numbers[first.shared])
        weights[already_summed] = first.weights[first.shared]
        added[already_summed] = False
    weights[added] = patient_weights(groups[added])
    weights[np.isin(numbers, unlabelled)] *= GUESS_WEIGHT
    shared = added & (patients_in(groups[added]) >= site.min_class_count)
    return FitScans(numbers, groups, weights, shared, site.min_class_count)


@also_without_labels
@Step
def receive_trunk(site: Site[FastSettings], request: Model) -> Empty:
    """Keep the trunk, at a site that had no part in the first fit."""
    site.embed.keep_trunk(request.weights)
    return Empty()


@also_without_labels
@MaskedStep
def count_unlabelled(site: Site[FastSettings], request: Empty) -> UnlabelledCount:
    """Count the unlabelled scans, so that the refit can be skipped where no site has any."""
    return UnlabelledCount(scans=len(site.unlabelled()))


@also_without_labels
@MaskedStep
def embed_unlabelled(site: Site[FastSettings], request: FirstFit) -> SecondMoments:
    """Score the unlabelled scans with the first fit, and report the added scans' second moments."""
    first = site.working(SiteFit) if site.has_working(SiteFit) else None
    scans = _refit_scans(site, first.scans if first else None)
    trunk = site.embed.trunks[request.trunk]
    fit = SiteFit(scans, site.embed(site.settings.check_backbone, trunk, scans.numbers))
    added_moments = fit.standardise(request.mean, request.scale)

    moments = from_triangle(opened(*request.moments))
    inverse = ridge_inverse(moments, fit.x.dtype)
    unlabelled_rows = np.searchsorted(scans.numbers, site.unlabelled())
    leverages = leverage(fit.x[unlabelled_rows], first.regression.inverse if first else inverse)
    targets = site.labels.targets()[scans.numbers].astype(np.float64)
    first_rows = np.searchsorted(scans.numbers, first.scans.numbers if first else [])
    if first:
        targets[first_rows] = first.summed.targets
    site.set_working(
        _Refit(
            fit=fit,
            first=first,
            first_moments=first.other_moments if first else moments,
            first_rows=first_rows,
            unlabelled_rows=unlabelled_rows,
            familiar=leverages <= request.unfamiliar_above,
            targets=targets,
            scores=fit.x @ (inverse @ request.solution.sums().astype(fit.x.dtype)),
        )
    )
    return added_moments


@also_without_labels
@MaskedStep
def pool_unlabelled(site: Site[FastSettings], request: PooledMoments) -> Distances:
    """Take in all sites' added moments, and report the distances of the scans that are in either fit's sums."""
    refit = site.working(_Refit)
    refit.fit.pool(refit.first_moments + from_triangle(opened(request.triangle)))
    in_sums = refit.fit.scans.shared.copy()
    if refit.first:
        in_sums[refit.first_rows] |= refit.first.scans.shared
    return refit.fit.distances(in_sums)


@also_without_labels
@MaskedStep
def sum_guesses(site: Site[FastSettings], request: Calibration) -> ClassSums:
    """Take the unlabelled scans' latest probabilities as their targets, and report the added scans' class sums.

    Unsure scans count too, so that every refit's sums cover the same scans, and the second moments are sent once.
    """
    refit = site.working(_Refit)
    rows = refit.unlabelled_rows
    refit.targets[rows] = softmax(refit.scores[rows] @ request.matrix, axis=1)
    refit.summed = refit.fit.sum_targets(refit.targets)
    return refit.summed.reply()


@also_without_labels
@Step
def score_guesses(site: Site[FastSettings], request: Solution) -> Empty:
    """Score every scan without its patient, so that no guess confirms itself. The calibration uses these scores."""
    refit = site.working(_Refit)
    assert refit.summed
    first_share = refit.first.summed.sent if refit.first else 0
    refit.scores = refit.fit.scores(request.sums() - first_share, refit.summed)
    if refit.first:
        refit.first.left_out_scores = refit.scores[refit.first_rows]
    rows = refit.unlabelled_rows
    guesses = Guesses(numbers=refit.fit.scans.numbers[rows], familiar=refit.familiar, scores=refit.scores[rows])
    site.remember(_MEMORY_KEY, guesses)
    return Empty()


def _reason_for_proposals(site: Site[FastSettings], unlearnt: list[int]) -> str:
    if not unlearnt:
        return _PROPOSED
    classes = site.settings.classes or []
    return f"{_PROPOSED} The model has not learnt {', '.join(classes[c] for c in unlearnt)}, and cannot rule that out."


@also_without_labels
@Step
def offer_guesses(site: Site[FastSettings], request: Offer) -> Empty:
    """Propose the surest labels, and list the scans worth grading. Under every policy, only a person applies them."""
    guesses = site.recall(_MEMORY_KEY, Guesses)
    if guesses is None:
        return Empty()
    still_unlabelled = np.isin(guesses.numbers, site.unlabelled())
    numbers = guesses.numbers[still_unlabelled]
    probabilities = softmax(guesses.scores[still_unlabelled] @ request.matrix, axis=1)
    predicted = probabilities.argmax(axis=1)
    proposed = surest(probabilities, site.groups[numbers], guesses.familiar[still_unlabelled])
    to_list = min(len(numbers) - len(proposed), _MOST_LISTED)
    listed = grading_order(probabilities, site.groups[numbers], proposed)[:to_list]

    labels = site.labels.given.copy()
    labels[numbers[proposed]] = predicted[proposed]
    suspects = np.full_like(labels, NO_LABEL)
    suspects[numbers[listed]] = predicted[listed]
    confidence = np.full(len(labels), np.nan)
    confidence[numbers] = probabilities.max(axis=1)
    rank = np.full(len(labels), np.nan)
    rank[numbers[listed]] = np.arange(len(listed)) + 1
    reason = _reason_for_proposals(site, request.unlearnt)
    reasons = [reason if suspect == NO_LABEL else _LISTED for suspect in suspects]
    scores = {"confidence": confidence, GRADING_RANK: rank}
    site.labels.offer(Proposal(labels, reasons, scores, request.model, suspects))
    return Empty()


STEPS = (receive_trunk, count_unlabelled, embed_unlabelled, pool_unlabelled, sum_guesses, score_guesses, offer_guesses)
