"""The coordinator's side of refitting `concord-fast` with unlabelled scans. It needs only sums over the sites."""

from dataclasses import dataclass

import numpy as np

from octfl.common.progress import log
from octfl.federation.protocol.records import Empty
from octfl.federation.server.exchange import Federation
from octfl.methods.concord.fast import unlabelled as steps
from octfl.methods.concord.fast.client import Head, calibrate_model
from octfl.methods.concord.fast.guessing import REFITS
from octfl.methods.label_check.messages import Pooled
from octfl.methods.label_check.pooling import Pool, SameSites, by_class, calibrated, values

_NEWTON_STEPS = 6


@dataclass(frozen=True)
class Refit:
    """The fit to the labelled scans and to so many unlabelled `scans`, at these `sites`. The rest is as in a `Pool`."""

    head: Head
    moments: np.ndarray
    leverage: np.ndarray
    sites: list[str]
    scans: int


def calibrate(pool: Pool, head: Head) -> None:
    """Fit the head's matrix to the labelled scans' left-out scores."""
    for _ in range(_NEWTON_STEPS):
        head.matrix = calibrated(head.matrix, pool.sum(calibrate_model, head))


def refit(federation: Federation, pool: Pool, first: Head, unfamiliar_above: float) -> Refit | None:
    """Guess the unlabelled scans' classes, and fit again, a few times over. None if no site has such a scan."""
    if not federation._saying("unlabelled"):
        return None
    counted = federation.sum(steps.count_unlabelled, Empty(), [*pool.sites, *federation._without_labels])
    if not (scans := round(counted.total.scans)):
        return None
    log.info("Learning from %d unlabelled scans", scans)
    everyone, standard = SameSites(federation), pool.standardisation
    everyone.sites = list(counted.each)
    request = steps.FirstFit(
        weights=pool.trunk.weights,
        mean=standard.mean,
        scale=standard.scale,
        moments=pool.moments,
        sums=first.sums,
        unfamiliar_above=unfamiliar_above,
    )
    added = values(everyone.sum(steps.embed_unlabelled, request).scatter)
    leverage, head = values(everyone.sum(steps.pool_unlabelled, Pooled(moments=added)).histogram), first
    for _ in range(REFITS):
        guessed = by_class(everyone.sum(steps.sum_guesses, steps.Calibrated(matrix=head.matrix)).sums).T
        head = Head(sums=first.sums + guessed, matrix=head.matrix)
        everyone.ask(steps.score_guesses, head)
        calibrate(pool, head)
    return Refit(head, pool.moments + added, leverage, everyone.sites, scans)
