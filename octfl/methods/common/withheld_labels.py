"""Labels that a method withholds or overrides for one round. When the run ends, they become suspects."""

from dataclasses import replace
from typing import Any

import numpy as np

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step

_KEY = "doubts"  # in saved rounds


class Suspects(Record):
    """For each scan whose label was set aside, (N,): the class that the model prefers, and its probability."""

    likelier: np.ndarray
    confidence: np.ndarray


def set_aside(site: Site[Any], proposal: Proposal, probabilities: np.ndarray) -> None:
    """Propose labels for this round. Those of a trusted site, and those that a person decided on, stay."""
    given = site.labels.given
    labels = np.where((given == NO_LABEL) | site.labels.decided | site.trusted, given, proposal.labels)
    likeliest, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    scores = {**proposal.scores, "top_probability": confidence}
    site.labels.propose(replace(proposal, labels=labels, scores=scores))
    likelier = np.where((labels != given) & (likeliest != given), likeliest, NO_LABEL)
    site.remember(_KEY, Suspects(likelier=likelier, confidence=confidence))


@Step
def restore_labels(site: Site[Any], request: Empty) -> Empty:
    """Put every label back, and leave the last round's suspects for people to review."""
    if last := site.recall(_KEY, Suspects):
        reason = "Its label was set aside in the last round, and the model takes it for another class."
        suspects = np.where(last.likelier == site.labels.given, NO_LABEL, last.likelier)
        site.labels.propose(Proposal(site.labels.given, reason, {"confidence": last.confidence}, suspects=suspects))
    return Empty()
