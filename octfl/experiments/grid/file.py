"""Reading a grid's YAML file, and expanding it into cells."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from octfl.common.errors import InputError
from octfl.common.text import suggest
from octfl.experiments.grid.cells import CEILING, NO_NOISE, Cell, Grid, NoiseModel, Split
from octfl.federation.settings import RunSettings
from octfl.methods import find_settings, method_names
from octfl.methods.configuration import configure
from octfl.storage.files import read_mapping, shipped
from octfl.storage.validation import ModelT, Names, Strict, validated
from octfl.storage.versions import Version

_VARIANT_NAME = re.compile(r"[a-z0-9][a-z0-9._+-]{0,63}")
_FORBIDDEN_SETTINGS = {"seed": "List the seeds under 'seeds' in the grid", "resume_from": "A grid resumes by itself"}


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


_OneOrMore = Annotated[list[Any], BeforeValidator(_as_list), Field(min_length=1)]


class _Block(Strict):
    methods: Names = []
    splits: _OneOrMore = [{}]
    noise: _OneOrMore = ["none"]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_as_list), Field(min_length=1)] = [0]


class _File(_Block):
    description: str = ""
    data: str | None = None
    config: str | None = None
    settings: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    ceiling: bool = True
    blocks: _OneOrMore = [{}]


def _expand(kind: type[ModelT], entries: list[Any], where: str, example: str) -> Iterator[ModelT]:
    """Expand the entries. One whose values are lists stands for every combination of them."""
    for entry in entries:
        if not isinstance(entry, dict):
            raise InputError(f"{where}: {entry!r} cannot be used. Write it like {example}.")
        choices = [value if isinstance(value, list) and value else [value] for value in entry.values()]
        for values in product(*choices):
            yield validated(kind, dict(zip(map(str, entry), values, strict=True)), where)


def _noises(entries: list[Any], where: str) -> list[NoiseModel]:
    entries = [NO_NOISE.model_dump() if entry in ("none", None, {"kind": "none"}) else entry for entry in entries]
    found = _expand(NoiseModel, entries, f"{where}, under 'noise'", "{kind: symmetric, rate: 0.6}, or none")
    return [noise if noise.rate else NO_NOISE for noise in found]


PinnedSettings = Mapping[str, Mapping[str, Any]]
"""By method or variant, the recorded settings that take the place of its defaults."""


class _Variants:
    """Resolves the name of a method or variant to its settings. A shared setting goes to the methods that have it."""

    def __init__(self, path: Path, file: _File, overrides: Mapping[str, Any], pinned: PinnedSettings) -> None:
        self._path = path
        self._file = file
        self._overrides = overrides
        self._pinned = pinned
        self._resolved: dict[str, tuple[str, RunSettings]] = {}
        for given in (file.settings, overrides, *file.variants.values()):
            for key, remedy in _FORBIDDEN_SETTINGS.items():
                if key in given:
                    raise InputError(f"{path}: '{key}' cannot be set. {remedy}.")

    def resolve(self, name: str) -> tuple[str, RunSettings]:
        """Return the method and the settings that `name` stands for."""
        if name not in self._resolved:
            try:
                self._resolved[name] = self._configure(name)
            except InputError as error:
                raise InputError(f"{self._path}, '{name}': {error}") from None
        return self._resolved[name]

    def _configure(self, name: str) -> tuple[str, RunSettings]:
        file = self._file
        methods = method_names()
        if name not in file.variants and name not in methods:
            raise InputError(f"There is no such method or variant. {suggest(name, [*methods, *file.variants])}")
        if not _VARIANT_NAME.fullmatch(name):
            raise InputError("A variant names a folder. Use only lower-case letters, digits, '-', '_', '+' and '.'.")
        variant = dict(file.variants.get(name, {}))
        method = str(variant.pop("method", name))
        if name in methods and method != name:
            raise InputError(f"That is another method's name. Give this variant of {method} its own.")
        fields = find_settings(method).model_fields
        shared = {key: value for key, value in file.settings.items() if key in fields}
        if name in self._pinned and self._path.parent == shipped("grids"):
            shared.pop("identify", None)  # earlier releases' grids left it to each method, and users cannot edit these
        overrides = {key: value for key, value in self._overrides.items() if key in fields}
        beside_grid = self._path.parent / (file.config or "")
        config = beside_grid if beside_grid.is_file() else file.config
        return configure(method, config, shared | variant | overrides, self._pinned.get(name))

    def refuse_unused(self) -> None:
        """Refuse a shared setting that none of the resolved methods has."""
        known = {key for method, _ in self._resolved.values() for key in find_settings(method).model_fields}
        for key in (*self._file.settings, *self._overrides):
            if key not in known:
                raise InputError(f"No method of {self._path} has a setting '{key}'. {suggest(key, known)}")


def _block_cells(block: _Block, ceiling: bool, variants: _Variants, where: str) -> Iterator[Cell]:
    if not block.methods:
        raise InputError(f"{where} names no method. Add a line like 'methods: [concord, fedavg]'.")
    splits = list(_expand(Split, block.splits, f"{where}, under 'splits'", "{sites: 5, alpha: 0.5}"))
    runs = list(product(_noises(block.noise, where), block.methods))
    if ceiling:
        runs.insert(0, (NO_NOISE, CEILING))
    for seed, split, (noise, name) in product(block.seeds, splits, runs):
        method, settings = variants.resolve(name)
        yield Cell(name, method, split, noise, settings.model_copy(update={"seed": seed}))


def _grid_path(grid: str | PathLike[str]) -> Path:
    presets = {path.stem: path for path in shipped("grids").glob("*.yaml")}
    if Path(grid).is_file():
        return Path(grid)
    if str(grid) not in presets:
        raise InputError(f"{grid} is neither a file nor a shipped grid. {suggest(str(grid), presets)}")
    return presets[str(grid)]


def read_grid(grid: str | PathLike[str], overrides: Mapping[str, Any], pinned: PinnedSettings | None = None) -> Grid:
    """Read a file or a shipped grid, and check every setting of every cell. `overrides` outrank the file."""
    path = _grid_path(grid)
    file = validated(_File, read_mapping(path, Version.GRID), path)
    variants = _Variants(path, file, overrides, pinned or {})
    block_defaults = file.model_dump(include=set(_Block.model_fields))
    cells: dict[str, Cell] = {}
    for number, entry in enumerate(file.blocks, 1):
        where = f"{path}, block {number}" if "blocks" in file.model_fields_set else str(path)
        if not isinstance(entry, dict):
            raise InputError(f"{where} must hold lines like 'methods: [concord, fedavg]'. Correct it.")
        block = validated(_Block, block_defaults | entry, where)
        for cell in _block_cells(block, file.ceiling, variants, where):
            cells.setdefault(cell.key, cell)
    variants.refuse_unused()
    data = path.parent / Path(file.data).expanduser() if file.data else None
    return Grid(path.stem, file.description.strip(), data, list(cells.values()))
