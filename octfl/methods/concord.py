"""The label check as a job of its own, and Concord, which then trains on the check's soft targets."""

from typing import Any, ClassVar

from octfl.federation.method import Method, State
from octfl.federation.step import Step
from octfl.methods.fedavg import LOGIT_ADJUSTMENT, averaging_round, train
from octfl.methods.label_check.edits import Correction, correct_labels
from octfl.methods.label_check.pooling import Pool
from octfl.methods.label_check.server import FEATURE, STEPS, require_two_sites, run_check
from octfl.methods.label_check.settings import ConcordSettings, LabelCheckSettings
from octfl.models.saved import model_hash


class LabelCheck(Method[ConcordSettings, State]):
    """The label check as a method: it runs in `start`, and no round follows."""

    settings_type: type[ConcordSettings] = LabelCheckSettings
    state_type = State
    steps: ClassVar[tuple[Step[Any, Any], ...]] = (*STEPS, correct_labels)
    trains = False

    @classmethod
    def check(cls, settings: ConcordSettings, sites: list[str]) -> None:
        require_two_sites(sites)

    @classmethod
    def _required_features(cls, settings: ConcordSettings) -> set[str]:
        return {FEATURE}

    def _check_and_correct(self) -> tuple[State, Pool]:
        """Judge the sites, and have them correct their labels. Returns a state without weights, and the pool."""
        result = run_check(self.federation, self.settings)
        trunk = model_hash(result.pool.trunk.weights)
        corrections = {
            site: Correction(
                trunk=trunk,
                allowed=result.allowed[site],
                noisy=judgement.verdict == "noisy",
                doubted=judgement.verdict == "undetermined" and judgement.evidence.get("table_needed", False),
                soft=self.trains,
            )
            for site, judgement in result.judgements.items()
            if site in result.allowed
        }
        applied = self.federation.ask(correct_labels, corrections)
        for site, judgement in result.judgements.items():
            if judgement.verdict == "noisy" and site not in applied:
                judgement.verdict = "undetermined"
                judgement.reason = "Its labels look noisy, but it missed the step that corrects them. Start a new run."
        return State(judgements=result.judgements, notes=result.notes), result.pool

    def start(self) -> State:
        weights = self.federation.initial_weights() if self.trains else {}
        return self._check_and_correct()[0].model_copy(update={"weights": weights})


class Concord(LabelCheck):
    """Concord: the label check, then FedAvg with logit adjustment on its soft targets."""

    settings_type = ConcordSettings
    steps = (*LabelCheck.steps, train)
    trains = True

    @classmethod
    def loss_terms(cls, settings: ConcordSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT]

    def round(self, state: State, t: int) -> None:
        averaging_round(self.federation, state, self.federation.sites, logit_adjust=True)
