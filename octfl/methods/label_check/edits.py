"""The step that turns a site's posteriors into edits, proposals, suspects and soft targets.

Arrays here have a row for each of the site's N scans, with or without a label.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from octfl.audit.proposal import NO_LABEL, Doubts, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.cases import Cases
from octfl.methods.label_check.settings import ConcordSettings
from octfl.methods.label_check.site_check import SiteCheck, Start
from octfl.methods.label_check.slices import remember_slice_likelihoods

_SCAN_REASON = "It looks like other patients' scans of another class."
_DISEASED_EYE_REASON = "The slices that stand out in this eye look like other patients' scans of another class."
_HEALTHY_EYE_REASON = "Too few slices of this eye look like other patients' scans of any disease."

Action = Literal["edit", "propose", "list"]


class Correction(Record):
    """What a site is to do with its posteriors.

    Attributes:
        trunk: The hash of the trunk's weights.
        allowed: Shape (C, C). Whether a label may change from the row's class to the column's.
        action: What happens to a label that is probably wrong. `edit`: the site's policy decides whether it changes.
            `propose`: only a person can change it. `list`: it is marked as a suspect.
        for_training: Whether training follows, so that the posteriors are kept as soft targets.
    """

    trunk: str
    allowed: np.ndarray
    action: Action
    for_training: bool


@dataclass(frozen=True)
class LabelProbabilities:
    """At a noisy site, each scan's posterior probability that its label is right. Shape (N,)."""

    values: np.ndarray


def restricted(posterior: np.ndarray, labels: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The posteriors, with the probability of each class that a label may not change to moved to that label."""
    kept = posterior * allowed[labels]
    kept[np.arange(len(labels)), labels] += 1 - kept.sum(axis=1)
    return kept.clip(0, 1)


def soft_targets(posterior: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The posteriors, with each scan's label raised to tie with any likelier class, so that none outranks it."""
    targets = posterior.copy()
    targets[np.arange(len(labels)), labels] = posterior.max(axis=1)
    return targets / targets.sum(axis=1, keepdims=True)


def _slice_targets(
    cases: Cases, class_log_likelihoods: np.ndarray, posterior: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """The labelled scans' soft targets. In each case, the slice that best shows the label keeps it on top."""
    targets = cases.targets(class_log_likelihoods, soft_targets(posterior, labels)[cases.first_scan])
    best_slices = np.array([rows[targets[rows, labels[rows]].argmax()] for rows in cases.volumes], dtype=int)
    targets[best_slices] = soft_targets(targets[best_slices], labels[best_slices])
    return targets


def _posterior(site: Site[ConcordSettings], check: SiteCheck, start: Start, allowed: np.ndarray) -> np.ndarray:
    """Each scan's class probabilities, (N, C). A scan that was not judged keeps its label."""
    given = site.labels.given
    posterior = one_hot(given, site.classes)
    if start.noise_fit:
        judged = check.scans.numbers[check.judged_scans]
        by_case = check.diagnoses(start.noise_fit.posterior)
        posterior[judged] = restricted(by_case[check.cases.of_scan[check.judged_scans]], given[judged], allowed)
    return posterior


def _doubts(check: SiteCheck, start: Start, scans: int) -> Doubts:
    """The probability that each judged label is wrong, whatever the verdict, and the likeliest other class."""
    likely = np.full(scans, NO_LABEL)
    doubt = np.full(scans, np.nan)
    if start.noise_fit:
        judged = check.scans.numbers[check.judged_scans]
        others = check.diagnoses(start.noise_fit.posterior)[check.cases.of_scan] * (1 - check.one_hot)
        likely[judged] = (others - check.one_hot)[check.judged_scans].argmax(axis=1)
        doubt[judged] = others[check.judged_scans].sum(axis=1)
    return Doubts(likely, doubt)


def _prepare_training(
    site: Site[ConcordSettings], check: SiteCheck, start: Start, posterior: np.ndarray | None, labels: np.ndarray
) -> np.ndarray | None:
    """Keep what training needs, and return the soft targets if any. `posterior` is given only at a noisy site."""
    given = site.labels.given
    numbers = check.scans.numbers
    cases = check.cases
    if posterior is not None:
        site.set_working(LabelProbabilities(posterior[np.arange(len(given)), given]))
    if cases.volumes and cases.healthy is not None:
        class_log_likelihoods = np.zeros((len(given), site.classes))
        class_log_likelihoods[numbers] = start.class_log_likelihoods
        remember_slice_likelihoods(site, class_log_likelihoods, cases.healthy)
    if posterior is None and not cases.volumes:
        return None
    targets = one_hot(given, site.classes) if posterior is None else posterior.copy()
    targets[numbers] = _slice_targets(cases, start.class_log_likelihoods, targets[numbers], labels[numbers])
    return targets


def _reasons(check: SiteCheck, likeliest: np.ndarray) -> list[str]:
    """The reason for changing each scan to its `likeliest` class. That of a slice speaks of the whole eye."""
    reasons = np.full(len(likeliest), _SCAN_REASON, dtype=object)
    for rows in check.cases.volumes:
        slices = check.scans.numbers[rows]
        looks_healthy = likeliest[slices[0]] == check.cases.healthy
        reasons[slices] = _HEALTHY_EYE_REASON if looks_healthy else _DISEASED_EYE_REASON
    return reasons.tolist()


def _drivers(check: SiteCheck, start: Start, likeliest: np.ndarray) -> np.ndarray:
    """For each scan, the slice of its case that a reviewer should see first."""
    numbers = check.scans.numbers
    case_classes = likeliest[numbers][check.cases.first_scan]
    drivers = np.arange(len(likeliest))
    drivers[numbers] = numbers[check.cases.drivers(start.class_log_likelihoods, case_classes)]
    return drivers


@Step
def correct_labels(site: Site[ConcordSettings], request: Correction) -> Empty:
    """Propose the likeliest class where it is likely enough, and mark the other doubtful labels as suspects.

    The slices of a case share one posterior, so a case changes whole or not at all.
    """
    check = site.working(SiteCheck)
    (start,) = check.starts.values()
    given = site.labels.given
    posterior = _posterior(site, check, start, request.allowed)
    likeliest = posterior.argmax(axis=1)
    confidence = posterior.max(axis=1)
    doubtful = (likeliest != given) & (given != NO_LABEL)
    changed = doubtful & (confidence >= site.settings.min_confidence) & (request.action != "list")
    labels = np.where(changed, likeliest, given)
    targets = None
    if request.for_training:
        targets = _prepare_training(site, check, start, posterior if request.action == "edit" else None, labels)
    site.labels.propose(
        Proposal(
            labels=labels,
            reason=_reasons(check, likeliest),
            scores={"confidence": confidence},
            model=request.trunk,
            suspects=np.where(doubtful & ~changed, likeliest, NO_LABEL),
            targets=targets,
            binding=request.action != "propose",
            drivers=_drivers(check, start, likeliest),
            doubts=_doubts(check, start, len(given)),
        )
    )
    return Empty()
