"""A training run's own evaluation, at the coordinator. It uses the same sums as the job `evaluate`."""

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.evaluation.scores import Basis
from octfl.evaluation.tally import Rubric
from octfl.federation.evaluation import client, left_out, threshold
from octfl.federation.evaluation.server import evaluate_at_sites
from octfl.federation.method import State
from octfl.federation.server.federation import Federation
from octfl.federation.server.site_scores import scored_model

STEPS = (*client.STEPS, *left_out.STEPS, *threshold.STEPS)
"""The steps that a site offers in any run."""


def tune_threshold(federation: Federation, state: State) -> None:
    """Choose a trained network's threshold for referral, on the patients that the sites set aside for it."""
    federation.sum(left_out.score_tuning_patients, scored_model(federation, state))
    threshold.choose_threshold(federation, state)


def evaluate_own_model(federation: Federation, state: State, *, held_back: bool) -> None:
    """Give the state its evaluation, on held-back patients or on the `LeftOut` ones. The run can do without it."""
    roster = federation.roster
    missing_before = dict(roster.missing)
    rubric = Rubric(federation.classes, federation.classes, state.referral)
    try:
        request = left_out.Judging(
            referral=state.referral, model=scored_model(federation, state) if held_back else None
        )
        enrolled = federation.sum(left_out.enrol_unseen, request)
        basis: Basis = "held_back" if held_back else "left_out"
        bases = dict.fromkeys(enrolled.each, basis)
        state.evaluation = evaluate_at_sites(federation, enrolled, [rubric], bases, rows_known=True)
        state.notes += [note for note in state.evaluation.notes if note not in state.notes]
    except RunError as error:
        log.warning("The run does without its pooled scores. %s", error)
        state.note("A site was lost while the scores were pooled, so there are none. The job evaluate gives them.")
    roster.missing = missing_before
