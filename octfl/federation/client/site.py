"""A site as a method's steps see it: its scans, labels, networks and saved state."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np

from octfl.audit.proposal import NO_LABEL
from octfl.audit.store import LabelStore
from octfl.common.seeds import stream
from octfl.data.records import Scan
from octfl.federation.client.patients import patients_by_class
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.protocol.records import Record, RecordT
from octfl.federation.protocol.statistics import Census
from octfl.federation.settings import RunSettings, TrainingSettings
from octfl.models.backbones import Classifier
from octfl.models.weights import Weights
from octfl.training.device import Compute, Images
from octfl.training.embedding import Embedder
from octfl.training.loop import Loss, Recipe, fit, outputs
from octfl.training.networks import Networks

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=RunSettings)


@dataclass
class Site(Generic[SettingsT]):
    """One site's N scans, in path order, without those that it holds back.

    Attributes:
        classes: The number of classes in the run.
        head_statistics: Whether the site sends what the Mahalanobis and the closed-form head are fitted to.
        scans: What is known of each scan, such as its eye. Take labels from `labels`, which heeds the log.
        images: The prepared scans, or on a frozen trunk their features.
        groups: Shape (N,). Equal for scans of one patient, and for copies.
        tuning: Marks those of the `held_back_scans` that are no test scans, but set aside for the referral threshold.
        trained_on: Given a run's id, marks the `scans`, and after them the `held_back_scans`, whose patients that run
            trained on. It gives None if the site took no part in the run.
        model: Gives the network with some weights loaded. There is one for each role.
        keep_model: Stores a model of the site's own, given its kind of head and notes. It never leaves.
        embed: Gives some scans' features under a frozen trunk.
        memory: What `remember` has stored. It is saved with each round.
        summed_with: The sites that are asked, if this step's reply is to be masked.
        census: What their patients come to, if they have been counted.
        fewest_summed: The fewest sites that the reply may be summed over. A step may raise it.
    """

    name: str
    settings: SettingsT
    classes: int
    min_class_count: int
    head_statistics: bool
    scans: list[Scan]
    held_back_scans: list[Scan]
    images: Images
    held_back: Images
    groups: np.ndarray
    held_back_groups: np.ndarray
    tuning: np.ndarray
    trained_on: Callable[[str], np.ndarray | None]
    labels: LabelStore
    compute: Compute
    model: Networks
    keep_model: Callable[[Weights, str, dict[str, Any]], None]
    embed: Embedder
    embed_held_back: Embedder
    round: int = 0
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    _working: dict[type, Any] = field(default_factory=dict)
    summed_with: list[str] = field(default_factory=list)
    census: Census | None = None
    fewest_summed: int = FEWEST_SITES

    @property
    def trusted(self) -> bool:
        """Whether the run names this site in `trusted_sites`."""
        return self.name in self.settings.trusted_sites

    def rng(self, purpose: str) -> np.random.Generator:
        """The random stream for one purpose in this round."""
        return stream(self.settings.seed, self.name, self.round, purpose)

    def labelled(self) -> np.ndarray:
        """The numbers of the scans that have a label in force."""
        return np.flatnonzero(self.labels.current != NO_LABEL)

    def unlabelled(self) -> np.ndarray:
        """The numbers of the scans that were given no label, without those that a person excluded or left so."""
        return np.flatnonzero(~self.labels.allowed.any(axis=1) & ~self.labels.decided & ~self.labels.excluded)

    def class_counts(self) -> np.ndarray:
        """Count the labels in force by class. Shape (C,)."""
        return np.bincount(self.labels.current[self.labelled()], minlength=self.classes)

    def class_patients(self) -> np.ndarray:
        """Count the patients who have each label in force. Shape (C,)."""
        return patients_by_class(self.labels.current, self.groups, self.classes)

    def score(self, model: Classifier) -> tuple[np.ndarray, np.ndarray]:
        """Every scan's features, (N, D), and logits, (N, C), in evaluation mode and without augmentation."""
        return outputs(model, self.images, self.compute)

    def recipe(self, **changes: Any) -> Recipe:
        """The run's recipe for training, with `changes` to its fields."""
        settings = self.settings
        assert isinstance(settings, TrainingSettings), "Only a method with training settings has a recipe."
        shared = settings.model_dump(include=set(Recipe.__dataclass_fields__))
        shared["learning_rate"] = settings.learning_rate_in(self.round)
        return replace(Recipe(epochs=settings.local_epochs, **shared), **changes)

    def fit(self, model: Classifier, loss: Loss, scans: np.ndarray | None = None, **changes: Any) -> float:
        """Train on `scans`, by default those with a label in force, and return the mean loss.

        `changes` replace fields of the `Recipe`.
        """
        scans = self.labelled() if scans is None else scans
        return fit(model, self.images, scans, loss, self.recipe(**changes), self.compute, self.rng("fit"))

    def remember(self, key: str, record: Record) -> None:
        """Keep a record for later rounds, across restarts."""
        self.memory = self.memory | {key: record.model_dump()}

    def recall(self, key: str, kind: type[RecordT]) -> RecordT | None:
        """The record that `remember` last kept under `key`, if any."""
        return kind.model_validate(self.memory[key]) if key in self.memory else None

    def begin_round(self, number: int, memory: dict[str, dict[str, Any]]) -> None:
        """Start a round from the `memory` that the previous one left, with no working values."""
        self.round = number
        self.memory = memory
        self._working = {}

    def set_working(self, value: object) -> None:
        """Keep a value in memory for the later steps of this round. It replaces any earlier one of its type."""
        self._working[type(value)] = value

    def working(self, kind: type[T]) -> T:
        """The value of that type which an earlier step of this round has kept."""
        return self._working[kind]

    def has_working(self, kind: type) -> bool:
        """Whether an earlier step of this round has kept a value of that type."""
        return kind in self._working
