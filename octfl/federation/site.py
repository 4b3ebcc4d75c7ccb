"""What a method's steps see of the site where they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np

from octfl.audit.store import NO_LABEL, LabelStore
from octfl.data.cache import Rows
from octfl.federation.records import Record, RecordT
from octfl.federation.settings import Settings
from octfl.models.backbones import Classifier
from octfl.models.weights import Weights, build, load_weights
from octfl.seeds import stream
from octfl.training.device import Compute
from octfl.training.embedding import Embedded
from octfl.training.loop import Loss, Recipe, fit

SettingsT = TypeVar("SettingsT", bound=Settings)


@dataclass
class Site(Generic[SettingsT]):
    """One site's N scans, in path order, without those that it holds back.

    Attributes:
        classes: The number of classes in the run.
        images: The prepared scans.
        groups: Shape (N,). Equal for scans of one patient, and for copies.
        embed: Gives the scans' frozen features, from the embedder's weights.
        memory: What `remember` has stored. It is saved with each round.
        scratch: For values that the steps of one round share. It is emptied when the next begins.
    """

    name: str
    settings: SettingsT
    classes: int
    min_class_count: int
    images: Rows
    held_back: Rows
    groups: np.ndarray
    labels: LabelStore
    compute: Compute
    embed: Callable[[Weights], Embedded]
    round: int = 0
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    scratch: dict[str, Any] = field(default_factory=dict)
    _models: dict[str, Classifier] = field(default_factory=dict)

    def rng(self, purpose: str) -> np.random.Generator:
        """The random stream for one purpose in this round."""
        return stream(self.settings.seed, self.name, self.round, purpose)

    def labelled(self) -> np.ndarray:
        """The numbers of the scans that have a label in force."""
        return np.flatnonzero(self.labels.current != NO_LABEL)

    def class_counts(self) -> np.ndarray:
        """Shape (C,). Of the labels in force."""
        return np.bincount(self.labels.current[self.labelled()], minlength=self.classes)

    def model(self, weights: Weights, role: str = "trained") -> Classifier:
        """The network with `weights` loaded. There is one for each role, built once."""
        if role not in self._models:
            self._models[role] = self.compute.place(build(self.settings.backbone, self.classes))
        load_weights(self._models[role], weights)
        return self._models[role]

    def fit(self, model: Classifier, loss: Loss, **changes: int | float | Sequence[str]) -> float:
        """Train on the labelled scans and return the mean loss. `changes` replace fields of the `Recipe`."""
        s = self.settings
        recipe = Recipe(s.local_epochs, s.batch_size, s.learning_rate, s.weight_decay, s.augment)
        recipe = replace(recipe, **changes)  # type: ignore[arg-type]
        return fit(model, self.images, self.labelled(), loss, recipe, self.compute, self.rng("fit"))

    def remember(self, key: str, record: Record) -> None:
        """Keep a record for later rounds, across restarts."""
        self.memory = self.memory | {key: record.model_dump()}

    def recall(self, key: str, kind: type[RecordT]) -> RecordT | None:
        """What `remember` last kept under `key`."""
        return kind.model_validate(self.memory[key]) if key in self.memory else None
