"""The base of every method: a `Method` runs at the coordinator, and its steps run at the sites."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np

from octfl.evaluation.scores import Evaluation, Gain
from octfl.federation.config import CoordinatorConfig
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.protocol.vector import summed_fields
from octfl.federation.server.federation import Federation
from octfl.federation.server.joining import agree_on_classes
from octfl.federation.settings import RunSettings, TrainingSettings
from octfl.federation.step import Step, SummedStep
from octfl.models.referral import Referral
from octfl.models.volume_rule import VolumeRule

SettingsT = TypeVar("SettingsT", bound=RunSettings)
StateT = TypeVar("StateT", bound="State")
Verdict = Literal["clean", "noisy", "undetermined"]


class Judgement(Record):
    """A method's verdict on one site, with its reason.

    Attributes:
        evidence: Goes into the summary as it is.
        labels_doubted: Whether a statistical test flagged the site's labels, whatever the verdict.
    """

    verdict: Verdict
    reason: str
    evidence: dict[str, Any] = {}
    labels_doubted: bool = False


class State(Record):
    """The state that the coordinator carries from round to round. A method adds its own fields in a subclass.

    Attributes:
        planned: The number of rounds that the run began with. Stages follow it, so that a run which is resumed with
            more rounds only lengthens its last stage.
        head_kind: The kind of head in `weights`, a key of `HEADS`.
        earlier_runs: The runs whose models training went on from.
    """

    planned: int = 0
    weights: dict[str, np.ndarray] = {}
    head_kind: str = "linear"
    judgements: dict[str, Judgement] = {}
    notes: list[str] = []
    earlier_runs: list[str] = []
    referral: Referral | None = None
    evaluation: Evaluation | None = None
    gains: dict[str, Gain] = {}

    def sites(self, verdict: Verdict) -> list[str]:
        """The sites with that verdict."""
        return [site for site, judgement in self.judgements.items() if judgement.verdict == verdict]

    def note(self, text: str) -> None:
        """Add a note to the run's summary and report, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)

    def volume_rule(self) -> VolumeRule | None:
        """How the model answers for a whole volume, if not by the mean of its slices."""
        return None


class Method(Generic[SettingsT, StateT]):
    """A method's server side, which runs at the coordinator and reaches the sites through `self.federation`.

    The state is saved after `start` and after each round, and the run may resume in another process, so
    keep nothing on `self`.

    Attributes:
        only_reads: Whether the method neither learns from labels nor judges them. A site's commands then pass over its
            runs when they look for the latest.
    """

    settings_type: type[SettingsT]
    state_type: type[StateT]
    steps: ClassVar[tuple[Step[Any, Any], ...]]
    trains: ClassVar[bool] = True
    only_reads: ClassVar[bool] = False

    def __init__(self, federation: Federation, settings: SettingsT) -> None:
        self.federation = federation
        self.settings = settings

    @classmethod
    def loss_terms(cls, settings: SettingsT) -> list[str]:
        """Name the terms that the loss adds to cross entropy. Each site logs them when the run opens."""
        return []

    @classmethod
    def completed(cls, settings: SettingsT, config: CoordinatorConfig) -> SettingsT:
        """A new run's settings, with anything that follows from the coordinator's own files."""
        return settings

    @classmethod
    def run_classes(cls, settings: SettingsT, held: Mapping[str, list[str]]) -> list[str]:
        """The run's classes, given the labels that each site has named. Raises `InputError` if they do not agree."""
        return agree_on_classes(held, settings.classes, settings.mapping)

    @classmethod
    def takes_coarse_labels(cls, settings: SettingsT) -> bool:
        """Whether the method can use a label that stands for several classes. If not, it refuses such a `class_map`."""
        return False

    @classmethod
    def check(cls, settings: SettingsT, sites: list[str]) -> None:
        """Raise `InputError` if the method cannot work with these sites."""

    @classmethod
    def fits_mahalanobis_head(cls, settings: SettingsT) -> bool:
        """Whether the run closes by fitting a Mahalanobis head, for which each site sends its own class means."""
        return isinstance(settings, TrainingSettings) and settings.mahalanobis_head

    @classmethod
    def can_mask(cls, settings: SettingsT) -> bool:
        """Whether secure aggregation is possible: a step is summed, and the rest reply only with `PerSite` fields."""
        others = [step for step in cls.steps if not isinstance(step, SummedStep)]
        if len(others) == len(cls.steps) or cls.fits_mahalanobis_head(settings):
            return False
        return not any(summed_fields(step.reply_type) for step in others)

    @classmethod
    def uses_unlabelled(cls, settings: SettingsT) -> bool:
        """Whether the method learns from unlabelled scans. If not, a site that lacks labels sits out."""
        return False

    @classmethod
    def requires_labels(cls) -> bool:
        """Whether only the sites with labels count towards the quorum."""
        return not all(step.works_without_labels for step in cls.steps)

    def learns_from_cases(self) -> bool:
        """Whether the method allows for slices that do not show the diagnosis of their volume or eye."""
        return False

    def start(self) -> StateT:
        """Do what comes before the first round, and return the first state."""
        return self.state_type(weights=self.federation.initial_weights())

    def round(self, state: StateT, t: int) -> None:
        """Do round `t`, counted from 0, and update `state`."""
        raise NotImplementedError

    def close(self, state: StateT) -> None:
        """Do what comes after the last round."""

    def site_counts(self, state: StateT) -> dict[str, SiteCounts] | None:
        """Supply each site's own score, so that the run makes no pass over the scans for it. It is read after `close`.

        A step of the method's makes them with `count_answers`. Unless its scans were held back, each must have been
        predicted with its patient left out of the fit, which is what the report will say.
        """
        return None
