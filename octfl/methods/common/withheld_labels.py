"""Labels that a method withholds or overrides for one round. When the run ends, they become suspects."""

from dataclasses import replace
from typing import Any

import numpy as np

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step

_KEY = "doubts"


class Doubts(Record):
    """Shape (N,). The likelier class of each scan whose label was set aside and disbelieved, and how likely it is."""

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
    site.remember(_KEY, Doubts(likelier=likelier, confidence=confidence))


@Step
def restore_labels(site: Site[Any], request: Empty) -> Empty:
    """Put every label back, and leave the last round's doubts for people to review."""
    if doubts := site.recall(_KEY, Doubts):
        reason = "Its label was set aside in the last round, and the model takes it for another class."
        suspects = np.where(doubts.likelier == site.labels.given, NO_LABEL, doubts.likelier)
        site.labels.propose(Proposal(site.labels.given, reason, {"confidence": doubts.confidence}, suspects=suspects))
    return Empty()
