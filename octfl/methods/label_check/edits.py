"""The step that turns a site's posteriors into edits, proposals, suspects and soft targets.

A label is a row of `allowed`, which marks one class, or several if the label is coarse.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from octfl.audit.proposal import NO_LABEL, Doubts, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.label_check.settings import ConcordSettings
from octfl.methods.label_check.site_check import SiteCheck, within_labels
from octfl.methods.label_check.slices import remember_fine_classes, remember_slice_likelihoods

_SCAN_REASON = "It looks like other patients' scans of another class."
_DISEASED_EYE_REASON = "The slices that stand out in this eye look like other patients' scans of another class."
_HEALTHY_EYE_REASON = "Too few slices of this eye look like other patients' scans of any disease."
_SHIFTS = (0.0, 0.7)
_CAUTIONS = (0.85, 0.62)
"""The factor of the class log-likelihoods behind a confidence, by the site's shift from the others.

A classifier that was fitted to its own posteriors is too sure, and more so on a scanner that one site alone has.
"""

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


def restricted(posterior: np.ndarray, allowed: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The posteriors, with the probability of each class that a label may not change to moved to that label."""
    kept = posterior * (allowed @ changes & ~allowed)
    return kept + within_labels(posterior, allowed) * (1 - kept.sum(axis=1, keepdims=True)).clip(0)


def soft_targets(posterior: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The posteriors, with each scan's label raised to tie with any likelier class, so that none outranks it."""
    targets = posterior.copy()
    targets[np.arange(len(targets)), np.where(allowed, posterior, -1).argmax(axis=1)] = posterior.max(axis=1)
    return targets / targets.sum(axis=1, keepdims=True)


def _posterior(check: SiteCheck) -> np.ndarray:
    """The cases' class probabilities under the noisy model, (K, C). A case that was not judged keeps its label."""
    if check.models is None or check.labels is None:
        return check.diagnoses()
    caution = np.interp(check.shift, _SHIFTS, _CAUTIONS)
    cautious = caution * (check.models.class_log_likelihoods + check.models.noisy.parameters.biases)
    parameters = replace(check.models.noisy.parameters, biases=np.zeros(cautious.shape[1]))
    return check.diagnoses(check.labels.expectation(cautious, parameters).posterior)


def _for_all_scans(site: Site[ConcordSettings], by_scan: np.ndarray, absent: float | str) -> np.ndarray:
    """Give values of the check's scans a row for each of the site's. Scans without a label get `absent`."""
    values = np.full((len(site.labels.given), *by_scan.shape[1:]), absent, dtype=by_scan.dtype)
    values[site.working(SiteCheck).scans.numbers] = by_scan
    return values


def _doubts(site: Site[ConcordSettings], check: SiteCheck, posterior: np.ndarray) -> Doubts:
    """The probability that each judged label is wrong, whatever the verdict, and the likeliest other class."""
    is_listed = check.judged_scans & (check.models is not None) & ~check.allowed.all(axis=1)
    likely = np.where(check.allowed, -1, posterior).argmax(axis=1)
    doubt = np.where(is_listed, (posterior * ~check.allowed).sum(axis=1).clip(0, 1), np.nan)
    return Doubts(_for_all_scans(site, likely, NO_LABEL), _for_all_scans(site, doubt, np.nan))


def _slice_targets(check: SiteCheck, posterior: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The labelled scans' soft targets. In each case, the slice that best shows the label keeps it on top."""
    targets = check.targets(soft_targets(posterior, allowed)[check.cases.first_scan])
    shows_label = (targets * allowed).max(axis=1)
    best_slices = np.array([rows[shows_label[rows].argmax()] for rows in check.cases.volumes], dtype=int)
    targets[best_slices] = soft_targets(targets[best_slices], allowed[best_slices])
    return targets


def _prepare_training(
    site: Site[ConcordSettings], check: SiteCheck, posterior: np.ndarray | None, allowed: np.ndarray
) -> np.ndarray | None:
    """Keep what training needs, and return the soft targets if any.

    Args:
        posterior: That of the check's scans, at a noisy site alone.
        allowed: Their labels after the edits.
    """
    cases = check.cases
    if posterior is not None:
        site.set_working(LabelProbabilities(_for_all_scans(site, (posterior * check.allowed).sum(axis=1), 0)))
    diagnoses = check.diagnoses()[cases.of_scan]
    if site.labels.coarse.any():
        remember_fine_classes(site, _for_all_scans(site, diagnoses, 0))
    if cases.volumes and cases.healthy is not None:
        remember_slice_likelihoods(site, _for_all_scans(site, check.class_log_likelihoods, 0), cases.healthy)
    if posterior is None and not cases.volumes:
        return None
    return _for_all_scans(site, _slice_targets(check, diagnoses if posterior is None else posterior, allowed), 0)


def _reasons(check: SiteCheck, likely: np.ndarray) -> np.ndarray:
    """The reason for changing each of the check's scans to its `likely` class. That of a slice speaks of the eye."""
    reasons = np.full(len(likely), _SCAN_REASON, dtype=object)
    for rows in check.cases.volumes:
        reasons[rows] = _HEALTHY_EYE_REASON if likely[rows[0]] == check.cases.healthy else _DISEASED_EYE_REASON
    return reasons


def _drivers(site: Site[ConcordSettings], check: SiteCheck, likely: np.ndarray) -> np.ndarray:
    """For each of the site's scans, the slice of its case that a reviewer should see first."""
    numbers = check.scans.numbers
    drivers = np.arange(len(site.labels.given))
    drivers[numbers] = numbers[check.cases.drivers(check.class_log_likelihoods, likely[check.cases.first_scan])]
    return drivers


@Step
def correct_labels(site: Site[ConcordSettings], request: Correction) -> Empty:
    """Propose the likeliest other class where it is likely enough, and rank all labels by doubt.

    The slices of a case share one posterior, so a case changes whole or not at all.
    """
    check = site.working(SiteCheck)
    unrestricted = _posterior(check)[check.cases.of_scan]
    doubts = _doubts(site, check, unrestricted)
    posterior = restricted(unrestricted, check.allowed, request.allowed)
    others = posterior * ~check.allowed
    doubtful = others.max(axis=1) > (posterior * check.allowed).sum(axis=1)
    likely = np.where(doubtful, others.argmax(axis=1), doubts.likely[check.scans.numbers])
    confidence = unrestricted[np.arange(len(likely)), likely]
    changed = doubtful & (confidence >= site.settings.min_confidence) & (request.action != "list")

    labels = site.labels.given.copy()
    labels[check.scans.numbers[changed]] = likely[changed]
    targets = None
    if request.for_training:
        edited = np.where(changed[:, None], likely[:, None] == np.arange(site.classes), check.allowed)
        targets = _prepare_training(site, check, posterior if request.action == "edit" else None, edited)
    site.labels.propose(
        Proposal(
            labels=labels,
            reason=_for_all_scans(site, _reasons(check, likely), _SCAN_REASON).tolist(),
            scores={"confidence": _for_all_scans(site, confidence, np.nan)},
            model=request.trunk,
            suspects=_for_all_scans(site, np.where(doubtful & ~changed, likely, NO_LABEL), NO_LABEL),
            targets=targets,
            binding=request.action != "propose",
            drivers=_drivers(site, check, likely),
            doubts=doubts,
        )
    )
    return Empty()
