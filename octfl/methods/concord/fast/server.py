"""`concord-fast` at the coordinator. The closed-form fit is that of Fed3R (arXiv 2406.01116)."""

from functools import partial

import numpy as np

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.common.text import counted
from octfl.federation.evaluation import Model
from octfl.federation.method import State
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.methods.concord.fast import private_client, private_server, unlabelled
from octfl.methods.concord.fast.client import Head, calibrate_model, score_left_out, sum_targets
from octfl.methods.concord.fast.refitting import calibrate, refit
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.concord.fine_tuning import CheckedState, LabelCheck
from octfl.methods.label_check.calibration import first_matrix
from octfl.methods.label_check.messages import quantile_of
from octfl.methods.label_check.pooling import Pool, by_class, over_pool, values
from octfl.methods.label_check.ridge import CONSTANT, ridge_inverse
from octfl.methods.label_check.settings import ConcordSettings
from octfl.methods.label_check.slices import WEIGHING
from octfl.models.frozen import TRUNK
from octfl.models.heads import with_head
from octfl.models.saved import model_hash
from octfl.models.trunk_weights import trunk_weights

_UNSURE_SHARE, _NEVER_UNSURE_FROM = 0.15, 0.99
_UNFAMILIAR_SHARE = 0.05


class FastState(CheckedState):
    """The model, and how it does at each site on patients left out of the fit.

    Attributes:
        guessing: The sites whose unlabelled scans are in the fit.
        offer: What those need for their proposals.
    """

    left_out: dict[str, SiteCounts] = {}
    guessing: list[str] = []
    offer: unlabelled.Offer | None = None


class ConcordFast(LabelCheck):
    """The label check, then its classifier refitted on the corrected labels. No network is trained."""

    settings: FastSettings
    settings_type = FastSettings
    state_type = FastState
    steps = (*LabelCheck.steps, *private_client.STEPS, *unlabelled.STEPS, sum_targets, calibrate_model, score_left_out)
    trains = True

    @classmethod
    def loss_terms(cls, settings: ConcordSettings) -> list[str]:
        if settings.privacy_budget:
            return []
        terms = ["less weight for scans with a doubtful label, under the policy review", WEIGHING]
        return terms + ["the model's own guesses as the targets of unlabelled scans"] * cls._uses_unlabelled(settings)

    @classmethod
    def _uses_unlabelled(cls, settings: ConcordSettings) -> bool:
        return isinstance(settings, FastSettings) and settings.use_unlabelled

    @classmethod
    def _required_features(cls, settings: ConcordSettings) -> set[str]:
        return {private_server.FEATURE} if settings.privacy_budget else super()._required_features(settings)

    def _fit(self, state: FastState, pool: Pool) -> None:
        sums = by_class(pool.sum(sum_targets, Empty()).sums).T
        if np.count_nonzero(learnt := sums[-1] > 0) < 2:
            raise RunError("Fewer than two classes have 'min_class_count' patients to report on. Add patients.")
        head = Head(sums=sums, matrix=first_matrix(pool.classes))
        calibrate(pool, head)
        moments, leverage = pool.moments, pool.leverage
        if again := refit(self.federation, pool, head, quantile_of(leverage, 1 - _UNFAMILIAR_SHARE)):
            head, moments, leverage = again.head, again.moments, again.leverage
        left_out = pool.gather(score_left_out, head)
        state.left_out = {site: reply.counts for site, reply in left_out.each.items()}
        odds = quantile_of(values(left_out.total.doubt), 1 - _UNSURE_SHARE)
        inverse, standard = ridge_inverse(moments, np.dtype(np.float64)), pool.standardisation
        tensors = {
            "scale": np.append(1 / standard.scale, CONSTANT),
            "shift": np.append(-standard.mean / standard.scale, 0),
            "coefficients": (inverse @ head.sums @ head.matrix).T,
            "inverse": inverse,
            "unfamiliar_above": [quantile_of(leverage, 1 - _UNFAMILIAR_SHARE)],
            "unsure_below": [min(1 / (1 + odds), _NEVER_UNSURE_FROM)],
        }
        state.weights = with_head(
            {TRUNK + name: array for name, array in pool.trunk.weights.items()},
            {name: np.ascontiguousarray(values, dtype=np.float32) for name, values in tensors.items()},
        )
        if again:
            model, absent = model_hash(state.weights), np.flatnonzero(~learnt).tolist()
            state.guessing, state.offer = (
                again.sites,
                unlabelled.Offer(matrix=head.matrix, model=model, unlearnt=absent),
            )
            state.note(f"The model also learnt from {counted(again.scans, 'unlabelled scan')}, by its own guesses.")
        if unlearnt := [name for name, known in zip(self.federation.classes, learnt, strict=True) if not known]:
            state.note(
                f"No site has 'min_class_count' patients of {', '.join(unlearnt)}, so the model has not learnt it."
            )

    def _fit_unchecked(self) -> FastState:
        """Fit the model where one site alone has labels, so that there are none to compare them with."""
        settings, state = self.settings, FastState()
        state.note(f"Only {self.federation.sites[0]} has labels. The check compares sites, so they were not checked.")
        if self.federation._with_cases:
            state.note("Without the check, every slice of a volume or eye was trained on that case's one label.")
        for note in state.notes:
            log.warning("%s", note)
        weights = trunk_weights(settings.check_backbone, self.federation.weights_source(settings.check_weights))
        over_pool(self.federation, Model(weights=weights), partial(self._fit, state))
        return state

    def start(self) -> State:
        if self.settings.privacy_budget:
            private_server.fit_privately(self.federation, self.settings, state := FastState())
            return state
        if len(self.federation.sites) < 2:
            return self._fit_unchecked()
        checked, pool = self._check_and_correct()
        state = FastState(judgements=checked.judgements, notes=checked.notes, rule=checked.rule)
        self._send_rule(state)
        over_pool(self.federation, pool.trunk, partial(self._fit, state), pool)
        return state

    def round(self, state: State, t: int) -> None:
        """The model is whole by now. A site proposes once in a round, so its guesses wait for this one."""
        if isinstance(state, FastState) and state.offer:
            self.federation.ask(unlabelled.offer_guesses, dict.fromkeys(state.guessing, state.offer))

    def _site_counts(self, state: State) -> dict[str, SiteCounts] | None:
        return state.left_out if isinstance(state, FastState) and not self.settings.holdback else None
