"""A grid's cells. Each is one run of one method, on one split, with one kind of noise and one seed."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from octfl.experiments.split.noise import Noise
from octfl.federation.settings import RunSettings
from octfl.storage.validation import Strict

CEILING = "fedavg"
"""The method whose accuracy on the true labels the others are measured against."""


class Split(Strict):
    """A split of patients among sites, with the share of the sites that are to be noisy."""

    sites: int = Field(5, ge=1)
    alpha: float = Field(0.5, gt=0)
    noisy_share: float = Field(0.6, ge=0, le=1)
    test_share: float = Field(0.2, gt=0, lt=1)
    own_looks: bool = False

    @property
    def name(self) -> str:
        """The split's part of a folder's name."""
        looks = "_own-looks" if self.own_looks else ""
        return f"sites-{self.sites}_alpha-{self.alpha}_noisy-{self.noisy_share}_test-{self.test_share}{looks}"

    def __str__(self) -> str:
        shares = f"{self.noisy_share * 100:g}% of sites noisy, {self.test_share * 100:g}% of scans for the test"
        looks = " with looks of their own" if self.own_looks else ""
        return f"{self.sites} sites{looks}, α {self.alpha:g}, {shares}"


class NoiseModel(Strict):
    """The label noise at the noisy sites."""

    kind: Noise
    rate: float = Field(ge=0, le=1)
    transitions: dict[str, str | list[str]] | None = None

    @property
    def family(self) -> str:
        """The kind of noise, followed by a short hash of its transitions if it has any."""
        if not self.rate:
            return "none"
        if not self.transitions:
            return self.kind
        digest = hashlib.sha256(json.dumps(self.transitions, sort_keys=True).encode()).hexdigest()
        return f"{self.kind}-{digest[:4]}"

    @property
    def name(self) -> str:
        """The noise's part of a folder's name."""
        return f"{self.family}-{self.rate}" if self.rate else "none"

    def __str__(self) -> str:
        return f"{self.family} {self.rate:g}" if self.rate else "no noise"


NO_NOISE = NoiseModel(kind="symmetric", rate=0)


@dataclass(frozen=True)
class Cell:
    """One run. `name` is that of a method, or of a variant of `method`."""

    name: str
    method: str
    split: Split
    noise: NoiseModel
    settings: RunSettings

    @property
    def seed(self) -> int:
        """The seed of the split, the noise, the initial weights and the training."""
        return self.settings.seed

    @property
    def condition(self) -> str:
        """The name of the split, noise and seed. Cells that share it share one federation folder."""
        return f"{self.split.name}_{self.noise.name}_seed-{self.seed}"

    @property
    def key(self) -> str:
        """The cell's folder, relative to `cells/`."""
        return f"{self.condition}/{self.name}"

    @property
    def is_ceiling(self) -> bool:
        """Whether the cell is FedAvg on the true labels."""
        return self.name == CEILING and not self.noise.rate

    def __str__(self) -> str:
        looks = " with looks of their own" if self.split.own_looks else ""
        return f"{self.name}, {self.split.sites} sites{looks}, α {self.split.alpha:g}, {self.noise}, seed {self.seed}"


@dataclass(frozen=True)
class Grid:
    """A grid's distinct cells. Within a block, cells that share a federation are adjacent."""

    name: str
    description: str
    data: Path | None
    cells: list[Cell]
