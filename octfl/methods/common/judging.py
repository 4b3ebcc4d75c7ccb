"""The base of the methods that judge sites: by the label check, or by their own published test."""

from typing import Any, ClassVar, TypeVar

from octfl.federation.method import StateT
from octfl.federation.step import Step
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.label_check import server as label_check
from octfl.methods.settings import JudgingSettings

SettingsT = TypeVar("SettingsT", bound=JudgingSettings)


class Judging(HeadFirst[SettingsT, StateT]):
    """A method that treats noisy sites differently.

    Under `identify: confirmed` its first state holds the label check's verdicts, and they stand for the whole run. A
    subclass applies its own test only if `settings.judges_as_published`.
    """

    steps: ClassVar[tuple[Step[Any, Any], ...]] = (*HeadFirst.steps, *label_check.STEPS)

    def first_state(self) -> StateT:
        if self.settings.judges_as_published:
            return self.state_type()
        result = label_check.run_check(self.federation, self.settings)
        return self.state_type(judgements=result.judgements, notes=result.notes)

    def unsuspected_sites(self, state: StateT) -> list[str]:
        """The clean sites, and those of which the label check could neither say that nor doubt the labels."""
        if self.settings.judges_as_published:
            return state.sites("clean")
        undoubted = [site for site in state.sites("undetermined") if not state.judgements[site].labels_doubted]
        return sorted([*state.sites("clean"), *undoubted])
