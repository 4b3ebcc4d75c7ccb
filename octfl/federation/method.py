"""How a method is written: a coordinator half, which is a `Method`, and a site half, which is its steps."""

from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.server.exchange import Federation
from octfl.federation.settings import Settings
from octfl.federation.step import Step

SettingsT = TypeVar("SettingsT", bound=Settings)
StateT = TypeVar("StateT", bound="State")
Verdict = Literal["clean", "noisy", "undetermined"]


class Judgement(Record):
    """What a method concludes about one site. `evidence` goes into the summary as it is."""

    verdict: Verdict
    reason: str
    evidence: dict[str, Any] = {}


class State(Record):
    """All that the coordinator carries from round to round. A method adds its own fields in a subclass.

    `planned` is the number of rounds that the run began with. Stages follow it, so that a run which is resumed with
    more rounds only lengthens its last stage.
    """

    planned: int = 0
    weights: dict[str, np.ndarray] = {}
    judgements: dict[str, Judgement] = {}
    notes: list[str] = []

    def sites(self, verdict: Verdict) -> list[str]:
        """The sites with that verdict."""
        return [site for site, judgement in self.judgements.items() if judgement.verdict == verdict]

    def note(self, text: str) -> None:
        """Tell the run's readers something, once."""
        if text not in self.notes:
            self.notes.append(text)


class Method(Generic[SettingsT, StateT]):
    """The coordinator's half. It reaches the sites only through `self.federation.ask`.

    The state is saved after `start` and after each round, and the run may resume in another process, so
    keep nothing on `self`.
    """

    settings_type: type[SettingsT]
    state_type: type[StateT]
    steps: ClassVar[tuple[Step[Any, Any], ...]]
    trains: ClassVar[bool] = True

    def __init__(self, federation: Federation, settings: SettingsT) -> None:
        self.federation, self.settings = federation, settings

    @classmethod
    def loss_terms(cls, settings: SettingsT) -> list[str]:
        """What the loss adds to cross entropy. Each site names these in its log when the run opens."""
        return []

    @classmethod
    def check(cls, settings: SettingsT, sites: list[str]) -> None:
        """Raise `InputError` if the method cannot work with these sites."""

    def start(self) -> StateT:
        """Do what comes before the first round, and return the first state."""
        return self.state_type(weights=self.federation.initial_weights())

    def round(self, state: StateT, t: int) -> None:
        """Do round `t`, counted from 0, and update `state`."""
        raise NotImplementedError

    def close(self, state: StateT) -> None:
        """Do what comes after the last round."""
