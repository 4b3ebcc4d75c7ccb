"""The step that turns a site's posteriors into edits, proposals, suspects and soft targets."""

import numpy as np

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.client import FIT
from octfl.methods.label_check.local_fit import LocalFit
from octfl.methods.label_check.settings import ConcordSettings

BELIEF = "belief in labels"
"""The key in `site.scratch`, at a noisy site, of each scan's probability that its label is right."""


class Correction(Record):
    """What a site is to do with its posteriors.

    Attributes:
        trunk: The hash of the trunk's weights.
        allowed: Shape (C, C). Whether a label may change from the row's class to the column's.
        noisy: The site's verdict is noisy, so its policy decides whether edits apply.
        doubted: The site looks noisy but the check cannot be sure, so edits are only proposed.
        soft: Training follows, so the posteriors are kept as targets.
    """

    trunk: str
    allowed: np.ndarray
    noisy: bool
    doubted: bool
    soft: bool


def within(posterior: np.ndarray, labels: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The posteriors, with the weight of each class that a scan's label may not change to given to that label."""
    kept = posterior * allowed[labels]
    kept[np.arange(len(labels)), labels] += 1 - kept.sum(axis=1)
    return kept.clip(0, 1)


def soft_targets(posterior: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The posteriors, with each scan's label raised to tie with any likelier class, so that it stays on top."""
    targets = posterior.copy()
    targets[np.arange(len(labels)), labels] = posterior.max(axis=1)
    return targets / targets.sum(axis=1, keepdims=True)


@Step
def correct_labels(site: Site[ConcordSettings], request: Correction) -> Empty:
    """Propose the likeliest class where it is likely enough, and mark the other doubtful labels as suspects."""
    fit: LocalFit = site.scratch[FIT]
    (start,), given = fit.starts.values(), site.labels.given
    posterior, scans = one_hot(given, site.classes), fit.scans.numbers[fit.scans.judged]
    if start.fit:
        posterior[scans] = within(start.fit.posterior, given[scans], request.allowed)
    likeliest, confidence = posterior.argmax(axis=1), posterior.max(axis=1)
    differs = (likeliest != given) & (given != NO_LABEL)
    changes = differs & (confidence >= site.settings.min_confidence) & (request.noisy or request.doubted)
    labels, targets = np.where(changes, likeliest, given), None
    if request.soft and request.noisy:
        site.scratch[BELIEF] = posterior[np.arange(len(given)), given]
        targets = posterior.copy()
        targets[scans] = soft_targets(posterior[scans], labels[scans])
    site.labels.propose(
        Proposal(
            labels=labels,
            reason="It looks like other patients' scans of another class.",
            scores={"confidence": confidence},
            model=request.trunk,
            suspects=np.where(differs & ~changes, likeliest, NO_LABEL),
            targets=targets,
            binding=request.noisy,
        )
    )
    return Empty()
