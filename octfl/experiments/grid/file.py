"""A grid's YAML file, and the cells that it stands for."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from octfl.common.errors import InputError
from octfl.common.text import suggest
from octfl.experiments.split.noise import Noise
from octfl.federation.settings import OPERATIONAL, Settings
from octfl.methods import find_settings, method_names
from octfl.methods.configuration import configure
from octfl.storage.files import read_mapping, shipped
from octfl.storage.validation import ModelT, Names, Strict, validated
from octfl.storage.versions import Version

CEILING = "fedavg"
"""The method whose accuracy on the true labels the others are measured against."""
_NAME = re.compile(r"[a-z0-9][a-z0-9._+-]{0,63}")
_NOT_SETTINGS = {"seed": "List the seeds under 'seeds' in the grid", "resume_from": "A grid resumes by itself"}


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


Several = Annotated[list[Any], BeforeValidator(_as_list), Field(min_length=1)]


class Split(Strict):
    """A split of patients among sites, with the share of the sites that are to be noisy."""

    sites: int = Field(5, ge=1)
    alpha: float = Field(0.5, gt=0)
    noisy_share: float = Field(0.6, ge=0, le=1)
    test_share: float = Field(0.2, gt=0, lt=1)

    @property
    def name(self) -> str:
        """The split's part of a folder's name."""
        return f"sites-{self.sites}_alpha-{self.alpha}_noisy-{self.noisy_share}_test-{self.test_share}"

    def __str__(self) -> str:
        shares = f"{self.noisy_share * 100:g}% of sites noisy, {self.test_share * 100:g}% of scans for the test"
        return f"{self.sites} sites, α {self.alpha:g}, {shares}"


class NoiseModel(Strict):
    """The label noise at the noisy sites."""

    kind: Noise
    rate: float = Field(ge=0, le=1)
    transitions: dict[str, str | list[str]] | None = None

    @property
    def family(self) -> str:
        """The kind, told apart from the same kind with other transitions."""
        mark = hashlib.sha256(json.dumps(self.transitions, sort_keys=True).encode()).hexdigest()[:4]
        return "none" if not self.rate else f"{self.kind}-{mark}" if self.transitions else self.kind

    @property
    def name(self) -> str:
        """The noise's part of a folder's name."""
        return f"{self.family}-{self.rate}" if self.rate else "none"

    def __str__(self) -> str:
        return f"{self.family} {self.rate:g}" if self.rate else "no noise"


NO_NOISE = NoiseModel(kind="symmetric", rate=0)


@dataclass(frozen=True)
class Cell:
    """One run. `name` is a method's or a variant's, and `settings` are resolved."""

    name: str
    method: str
    split: Split
    noise: NoiseModel
    settings: Settings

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
        return f"{self.name}, {self.split.sites} sites, α {self.split.alpha:g}, {self.noise}, seed {self.seed}"


@dataclass(frozen=True)
class Grid:
    """A grid's cells, each once, with those that share a federation next to each other in each block."""

    name: str
    description: str
    data: Path | None
    cells: list[Cell]


class _Block(Strict):
    methods: Names = []
    splits: Several = [{}]
    noise: Several = ["none"]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_as_list), Field(min_length=1)] = [0]


class _File(_Block):
    description: str = ""
    data: str | None = None
    config: str | None = None
    settings: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    ceiling: bool = True
    blocks: Several = [{}]


def _each(kind: type[ModelT], entries: list[Any], where: str, example: str) -> Iterator[ModelT]:
    """Expand the entries. One whose values are lists stands for every combination of them."""
    for entry in entries:
        if not isinstance(entry, dict):
            raise InputError(f"{where}: {entry!r} cannot be used. Write it like {example}.")
        choices = [value if isinstance(value, list) and value else [value] for value in entry.values()]
        for values in product(*choices):
            yield validated(kind, dict(zip(map(str, entry), values, strict=True)), where)


def _noises(entries: list[Any], where: str) -> list[NoiseModel]:
    entries = [NO_NOISE.model_dump() if entry in ("none", None, {"kind": "none"}) else entry for entry in entries]
    found = _each(NoiseModel, entries, f"{where}, under 'noise'", "{kind: symmetric, rate: 0.6}, or none")
    return [noise if noise.rate else NO_NOISE for noise in found]


Begun = Mapping[str, Mapping[str, Any]]
"""The settings that each method or variant has been run with."""


class _Variants:
    """Each name's method and settings. A shared setting goes to the methods that have it."""

    def __init__(self, path: Path, file: _File, overrides: Mapping[str, Any], begun: Begun) -> None:
        self._path, self._file, self._overrides, self._begun = path, file, overrides, begun
        self._known: set[str] = set()
        self._found: dict[str, tuple[str, Settings]] = {}
        for given in (file.settings, overrides, *file.variants.values()):
            for key in _NOT_SETTINGS.keys() & given.keys():
                raise InputError(f"{path}: '{key}' cannot be set. {_NOT_SETTINGS[key]}.")

    def resolve(self, name: str) -> tuple[str, Settings]:
        if name not in self._found:
            try:
                self._found[name] = self._configure(name)
            except InputError as error:
                raise InputError(f"{self._path}, '{name}': {error}") from None
        return self._found[name]

    def _configure(self, name: str) -> tuple[str, Settings]:
        file, methods = self._file, method_names()
        if name not in file.variants and name not in methods:
            raise InputError(f"There is no such method or variant. {suggest(name, [*methods, *file.variants])}")
        if not _NAME.fullmatch(name):
            raise InputError("A variant names a folder. Use only lower-case letters, digits, '-', '_', '+' and '.'.")
        own = dict(file.variants.get(name, {}))
        method = str(own.pop("method", name))
        if name in methods and method != name:
            raise InputError(f"That is another method's name. Give this variant of {method} its own.")
        fields = find_settings(method).model_fields.keys()
        self._known |= fields
        shared, overrides = ({k: v for k, v in s.items() if k in fields} for s in (file.settings, self._overrides))
        beside = self._path.parent / (file.config or "")
        stored = self._begun.get(name)
        older = stored is not None and fields - OPERATIONAL - stored.keys()  # its version may have had other defaults
        config = beside if beside.is_file() else file.config
        return configure(method, config, shared | own | overrides, stored if older else None)

    def refuse_unused(self) -> None:
        for key in {*self._file.settings, *self._overrides} - self._known:
            raise InputError(f"No method of {self._path} has a setting '{key}'. {suggest(key, self._known)}")


def _block_cells(block: _Block, ceiling: bool, variants: _Variants, where: str) -> Iterator[Cell]:
    if not block.methods:
        raise InputError(f"{where} names no method. Add a line like 'methods: [concord, fedavg]'.")
    splits = list(_each(Split, block.splits, f"{where}, under 'splits'", "{sites: 5, alpha: 0.5}"))
    runs = [(NO_NOISE, CEILING)] * ceiling + list(product(_noises(block.noise, where), block.methods))
    for seed, split, (noise, name) in product(block.seeds, splits, runs):
        method, settings = variants.resolve(name)
        yield Cell(name, method, split, noise, settings.model_copy(update={"seed": seed}))


def _find(grid: str | PathLike[str]) -> Path:
    presets = {path.stem: path for path in shipped("grids").glob("*.yaml")}
    if Path(grid).is_file():
        return Path(grid)
    if str(grid) not in presets:
        raise InputError(f"{grid} is neither a file nor a shipped grid. {suggest(str(grid), presets)}")
    return presets[str(grid)]


def read_grid(grid: str | PathLike[str], overrides: Mapping[str, Any], begun: Begun | None = None) -> Grid:
    """Read a file or a shipped grid, and check every setting of every cell. `overrides` outrank the file.

    Where an older version has `begun` a method's cells, a setting that the grid does not give stays as it was.
    """
    path = _find(grid)
    file = validated(_File, read_mapping(path, Version.GRID), path)
    variants, defaults = (
        _Variants(path, file, overrides, begun or {}),
        file.model_dump(include=set(_Block.model_fields)),
    )
    cells: dict[str, Cell] = {}
    for number, entry in enumerate(file.blocks, 1):
        where = f"{path}, block {number}" if "blocks" in file.model_fields_set else str(path)
        if not isinstance(entry, dict):
            raise InputError(f"{where} must hold lines like 'methods: [concord, fedavg]'. Correct it.")
        for cell in _block_cells(validated(_Block, defaults | entry, where), file.ceiling, variants, where):
            cells.setdefault(cell.key, cell)
    variants.refuse_unused()
    data = path.parent / Path(file.data).expanduser() if file.data else None
    return Grid(path.stem, file.description.strip(), data, list(cells.values()))
