"""Labels that a method withholds or overrides for one round. When the run ends, they become suspects."""

from dataclasses import replace
from typing import Any

import numpy as np

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step

_SUSPECTS_KEY = "doubts"


class Suspects(Record):
    """The scans whose label was withheld or overridden in the latest round.

    Attributes:
        likelier: Shape (N,). The class that the model predicts instead, or `NO_LABEL` for any other scan.
        confidence: Shape (N,). The model's top probability.
    """

    likelier: np.ndarray
    confidence: np.ndarray


def propose_for_round(site: Site[Any], proposal: Proposal, probabilities: np.ndarray) -> None:
    """Propose labels for this round only. A trusted site's labels, and those that a person decided on, stay."""
    given = site.labels.given
    is_fixed = (given == NO_LABEL) | site.labels.decided | site.trusted
    labels = np.where(is_fixed, given, proposal.labels)
    predicted = probabilities.argmax(axis=1)
    confidence = probabilities.max(axis=1)
    site.labels.propose(replace(proposal, labels=labels, scores={**proposal.scores, "top_probability": confidence}))
    is_suspect = (labels != given) & (predicted != given)
    site.remember(_SUSPECTS_KEY, Suspects(likelier=np.where(is_suspect, predicted, NO_LABEL), confidence=confidence))


@Step
def restore_labels(site: Site[Any], request: Empty) -> Empty:
    """Restore every given label, and log the last round's suspects for people to review."""
    latest = site.recall(_SUSPECTS_KEY, Suspects)
    if latest:
        given = site.labels.given
        suspects = np.where(latest.likelier == given, NO_LABEL, latest.likelier)
        reason = "Its label was withheld in the last round, and the model predicts another class."
        site.labels.propose(Proposal(given, reason, {"confidence": latest.confidence}, suspects=suspects))
    return Empty()
