"""`concord-fast` at the coordinator. The closed-form fit is that of Fed3R (arXiv 2406.01116)."""

import numpy as np

from octfl.common.errors import RunError
from octfl.common.text import counted
from octfl.federation.evaluation.threshold import choose_threshold
from octfl.federation.evaluation.training_runs import evaluate_own_model
from octfl.federation.method import State
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.methods.concord.fast import client, gain
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.concord.private import client as private_client
from octfl.methods.concord.private.server import fit_privately
from octfl.methods.concord.unlabelled import client as unlabelled_client
from octfl.methods.concord.unlabelled.server import refit_with_unlabelled
from octfl.methods.label_check.method import CheckedState, LabelCheck
from octfl.methods.label_check.settings import ConcordSettings
from octfl.methods.label_check.slices import SLICE_WEIGHTING
from octfl.methods.ridge.histograms import quantile_of
from octfl.methods.ridge.messages import Solution, array_of
from octfl.methods.ridge.regression import CONSTANT
from octfl.methods.ridge.server import FederatedRidge
from octfl.models.frozen import frozen_model_weights
from octfl.models.heads import RidgeHead
from octfl.models.saved import model_hash

_UNSURE_SHARE = 0.15
"""The model calls this share of the training scans unsure, by their left-out probabilities."""
_NEVER_UNSURE_FROM = 0.99
_UNFAMILIAR_SHARE = 0.05
"""The model calls this share of the training scans unfamiliar, by the length of their standardised features."""


class FastState(CheckedState):
    """The state of `concord-fast`.

    Attributes:
        left_out: How the model does at each site, on patients left out of the fit.
        guessing: The sites whose unlabelled scans are in the fit.
        offer: What those sites need to propose labels for them.
    """

    left_out: dict[str, SiteCounts] = {}
    guessing: list[str] = []
    offer: unlabelled_client.Offer | None = None


def _head_tensors(ridge: FederatedRidge, solution: Solution, odds_histogram: np.ndarray) -> dict[str, np.ndarray]:
    """The tensors of the `RidgeHead` for a finished fit."""
    mean = ridge.standardisation.mean
    scale = ridge.standardisation.scale
    odds = quantile_of(odds_histogram, 1 - _UNSURE_SHARE)
    return {
        "scale": np.append(1 / scale, CONSTANT),
        "shift": np.append(-mean / scale, 0),
        "coefficients": ridge.coefficients(solution).T,
        "unfamiliar_above": np.array([quantile_of(array_of(ridge.distances.lengths), 1 - _UNFAMILIAR_SHARE)]),
        "unsure_below": np.array([min(1 / (1 + odds), _NEVER_UNSURE_FROM)]),
    }


class ConcordFast(LabelCheck):
    """The label check, then its classifier refitted on the corrected labels. No network is trained."""

    settings: FastSettings
    settings_type = FastSettings
    state_type = FastState
    steps = (*LabelCheck.steps, *client.STEPS, gain.score_gain, *unlabelled_client.STEPS, *private_client.STEPS)
    trains = True

    @classmethod
    def loss_terms(cls, settings: ConcordSettings) -> list[str]:
        if settings.privacy_budget:
            return []
        terms = ["less weight for scans with a doubtful label, under the policy review", SLICE_WEIGHTING]
        if cls.uses_unlabelled(settings):
            terms.append("the model's own guesses as the targets of unlabelled scans")
        return terms

    @classmethod
    def takes_coarse_labels(cls, settings: ConcordSettings) -> bool:
        return not settings.privacy_budget

    @classmethod
    def uses_unlabelled(cls, settings: ConcordSettings) -> bool:
        return isinstance(settings, FastSettings) and settings.use_unlabelled

    def _fit(self, state: FastState, labelled: FederatedRidge) -> None:
        """Give `state` the model, from the fit to the labelled scans and then from any unlabelled ones."""
        solution = labelled.solve(client.sum_targets)
        if solution is None:
            raise RunError("Fewer than two classes have 'min_class_count' patients to report on. Add patients.")
        unlearnt = np.flatnonzero(~solution.reported).tolist()
        state.gains = gain.gains(labelled, client.Scoring(solution=solution, rule=state.rule))
        ridge = labelled
        refit = refit_with_unlabelled(labelled, solution, quantile_of(labelled.leverage, 1 - _UNFAMILIAR_SHARE))
        if refit:
            ridge = refit.ridge
            solution = refit.solution

        scores = labelled.cohort.sum(client.score_left_out, client.Scoring(solution=solution, rule=state.rule))
        state.left_out = {site: reply.counts for site, reply in scores.each.items()}
        head = _head_tensors(ridge, solution, array_of(scores.total.odds))
        state.weights = frozen_model_weights(ridge.encoder.weights, head)
        state.head_kind = RidgeHead.kind
        choose_threshold(self.federation, state)
        if not self.federation.roster.sites_with_held_back:
            evaluate_own_model(self.federation, state, held_back=False)

        if refit:
            state.guessing = ridge.cohort.sites
            state.offer = unlabelled_client.Offer(
                matrix=solution.matrix, model=model_hash(state.weights), unlearnt=unlearnt
            )
            state.note(f"The model also learnt from {counted(refit.scans, 'unlabelled scan')}, by its own guesses.")
        if unlearnt:
            names = ", ".join(self.federation.classes[c] for c in unlearnt)
            state.note(f"No site has 'min_class_count' patients of {names}, so the model has not learnt it.")

    def _check_and_fit(self) -> FastState:
        checked = self.check_and_correct()
        state = FastState(judgements=checked.judgements, notes=checked.notes, rule=checked.rule)
        self._fit(state, checked.ridge)
        return state

    def start(self) -> State:
        if self.settings.privacy_budget:
            state = FastState()
            fit_privately(self.federation, self.settings, state)
            return state
        return self._check_and_fit()

    def round(self, state: State, t: int) -> None:
        """Propose labels for the unlabelled scans. A site proposes once in a round, and the check used the first."""
        if isinstance(state, FastState) and state.offer:
            self.federation.ask(unlabelled_client.offer_guesses, dict.fromkeys(state.guessing, state.offer))

    def site_counts(self, state: State) -> dict[str, SiteCounts] | None:
        return state.left_out if isinstance(state, FastState) else None
