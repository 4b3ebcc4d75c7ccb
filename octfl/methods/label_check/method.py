"""The label check as a method of its own, and as the first stage of those that train on its corrections."""

from typing import Any, ClassVar

from octfl.federation.method import Judgement, Method, State
from octfl.federation.step import Step
from octfl.methods.label_check import server
from octfl.methods.label_check.edits import Action, Correction, correct_labels
from octfl.methods.label_check.server import CheckResult, run_check
from octfl.methods.label_check.settings import ConcordSettings, LabelCheckSettings
from octfl.models.saved import model_hash
from octfl.models.volume_rule import VolumeRule


class CheckedState(State):
    """The state after the check, with the rule by which the model answers for a whole volume."""

    rule: VolumeRule | None = None

    def volume_rule(self) -> VolumeRule | None:
        return self.rule


def _action(judgement: Judgement) -> Action:
    if judgement.verdict == "noisy":
        return "edit"
    if judgement.verdict == "undetermined" and judgement.labels_doubted:
        return "propose"
    return "list"


class LabelCheck(Method[ConcordSettings, State]):
    """The label check: it finds the sites with wrong labels and corrects them, and trains nothing."""

    settings_type: type[ConcordSettings] = LabelCheckSettings
    state_type = CheckedState
    steps: ClassVar[tuple[Step[Any, Any], ...]] = (*server.STEPS, correct_labels)
    trains = False

    @classmethod
    def takes_coarse_labels(cls, settings: ConcordSettings) -> bool:
        return True

    def learns_from_cases(self) -> bool:
        return True

    def check_and_correct(self) -> CheckResult:
        """Judge the sites, and have them correct their labels."""
        result = run_check(self.federation, self.settings)
        trunk = model_hash(result.ridge.encoder.weights)
        corrections = {
            site: Correction(
                trunk=trunk, allowed=allowed, action=_action(result.judgements[site]), for_training=self.trains
            )
            for site, allowed in result.allowed.items()
        }
        corrected = self.federation.ask(correct_labels, corrections)
        for site, judgement in result.judgements.items():
            if judgement.verdict == "noisy" and site not in corrected:
                judgement.verdict = "undetermined"
                judgement.reason = "Its labels look noisy, but it missed the step that corrects them. Start a new run."
        return result

    def start(self) -> State:
        result = self.check_and_correct()
        return CheckedState(judgements=result.judgements, notes=result.notes, rule=result.rule)
