"""The coordinator's side of refitting `concord-fast` with unlabelled scans. It uses only sums over the sites."""

from dataclasses import dataclass, replace

from octfl.common.progress import log
from octfl.federation.protocol.records import Empty
from octfl.methods.concord.unlabelled import client
from octfl.methods.ridge.cohort import Cohort
from octfl.methods.ridge.messages import PooledMoments, Solution, sealed
from octfl.methods.ridge.server import FederatedRidge
from octfl.models.saved import model_hash

REFITS = 2


@dataclass(frozen=True)
class Refit:
    """The fit to the labelled scans and to a number of unlabelled `scans`."""

    ridge: FederatedRidge
    solution: Solution
    scans: int


def refit_with_unlabelled(labelled: FederatedRidge, first: Solution, unfamiliar_above: float) -> Refit | None:
    """Guess the unlabelled scans' classes and fit again, `REFITS` times. None if no site has such a scan.

    Args:
        labelled: The fit to the labelled scans, whose solution is `first`. Only those scans calibrate the refit.
        unfamiliar_above: The leverage above which a scan is unlike the labelled ones.
    """
    federation = labelled.cohort.federation
    if not federation.roster.sites_with_unlabelled_scans:
        return None
    newcomers = federation.roster.sites_without_labels
    federation.ask(client.receive_trunk, dict.fromkeys(newcomers, labelled.encoder))
    counts = federation.sum(client.count_unlabelled, Empty(), [*labelled.cohort.sites, *newcomers])
    scans = round(counts.total.scans)
    if not scans:
        return None
    log.info("Learning from %d unlabelled scans", scans)

    cohort = Cohort(federation, list(counts.each))
    request = client.FirstFit(
        **dict(labelled.standardisation),
        trunk=model_hash(labelled.encoder.weights),
        moments=labelled.moments,
        solution=first,
        unfamiliar_above=unfamiliar_above,
    )
    added_moments = sealed(cohort.sum(client.embed_unlabelled, request).total.scatter)
    distances = cohort.sum(client.pool_unlabelled, PooledMoments(triangle=added_moments)).total

    solution = first
    for _ in range(REFITS):
        calibration = client.Calibration(inputs=request.inputs, matrix=solution.matrix)
        added_sums = sealed(cohort.sum(client.sum_guesses, calibration).total.sums)
        solution = solution.model_copy(update={"parts": [*first.parts, added_sums]})
        cohort.ask(client.score_guesses, solution)
        solution = labelled.calibrate(solution)
    ridge = replace(labelled, cohort=cohort, moments=[*labelled.moments, added_moments], distances=distances)
    return Refit(ridge, solution, scans)
