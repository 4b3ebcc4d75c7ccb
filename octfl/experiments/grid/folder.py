"""A grid's folder of results. Shards merge by joining their `results.jsonl`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from octfl.common.errors import InputError
from octfl.experiments.grid.cells import Cell
from octfl.federation.settings import OPERATIONAL
from octfl.reporting.lines import read_lines
from octfl.storage.files import require_new, write_atomic
from octfl.storage.versions import Version


class Outcome(BaseModel):
    """The record of a cell's run.

    Attributes:
        data: A hash of the scans and their labels.
        curve: Pairs of a round and its test accuracy.
        pins_settings: The defaults may have changed since the run, so its settings stand in for them in this folder.
    """

    status: Literal["running", "done", "failed", "refused"]
    method: str
    settings: dict[str, Any]
    data: str
    hardware: str
    seconds: float = 0
    message: str = ""
    scores: dict[str, float | None] = {}
    curve: list[tuple[int, float]] = []
    pins_settings: bool = False

    @property
    def holds_work(self) -> bool:
        """Whether the cell has results or a checkpoint, which must not be mixed with another grid's."""
        return self.status in ("done", "running")

    def mismatch(self, cell: Cell, data_hash: str | None) -> str | None:
        """Say how the recorded run differs from `cell` on the data with that hash, or return None if it does not."""
        asked = cell.settings.model_dump(mode="json", exclude=OPERATIONAL) | {"method": cell.method}
        used = self.settings | {"method": self.method}
        differences = [
            f"{key}={used[key]}, not {value}" for key, value in asked.items() if used.get(key, value) != value
        ]
        if differences:
            return f"was run with {'; '.join(differences)}"
        if data_hash and self.data != data_hash:
            return "was run on other scans or labels"
        return None


Outcomes = Mapping[str, Outcome]


class GridFolder:
    """A grid's folder. `results.jsonl` has a line for each cell begun, and is all that resuming and tables need.

    `cells/CONDITION/NAME/` is a cell's run. `.work/` holds locks, and the federations in use.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.records = root / "results.jsonl"
        self.work = root / ".work"
        self._content = b""
        self._outcomes: dict[str, Outcome] = {}
        self._lines: dict[str, str] = {}
        try:
            require_new(root)
        except InputError:
            is_a_grid = self.records.exists() or self.work.is_dir()  # checked last: another shard may be creating it
            if not is_a_grid:
                raise

    def create(self) -> None:
        """Make the folder, which from then on counts as a grid's."""
        self.work.mkdir(parents=True, exist_ok=True)

    def run(self, cell: Cell) -> Path:
        """Return the cell's run folder."""
        return self.root / "cells" / cell.key

    def outcomes(self) -> dict[str, Outcome]:
        """Read the records by cell. Where files were joined, a finished cell outranks other lines for the same one."""
        content = self.records.read_bytes() if self.records.exists() else b""
        if content != self._content:  # parsing thousands of records would take longer than a cell on a frozen trunk
            self._outcomes = self._read() if content else {}
            self._lines = {}
            self._content = content
        return dict(self._outcomes)

    def _read(self) -> dict[str, Outcome]:
        found: dict[str, Outcome] = {}
        for number, line in enumerate(read_lines(self.records, Version.GRID_RESULTS), 1):
            try:
                key = str(line.pop("cell"))
                outcome = Outcome.model_validate(line)
            except (KeyError, ValidationError):
                raise InputError(f"{self.records}: record {number} is damaged. Delete it to run it again.") from None
            if key not in found or found[key].status != "done":
                found[key] = outcome
        return found

    def pinned_settings(self) -> dict[str, dict[str, Any]]:
        """Return, by method or variant, the recorded settings that take the place of its defaults."""
        return {
            key.rpartition("/")[2]: outcome.settings
            for key, outcome in self.outcomes().items()
            if outcome.pins_settings and outcome.holds_work
        }

    def record(self, cell: Cell, outcome: Outcome) -> None:
        """Store a cell's record."""
        with FileLock(self.work / "results.lock"):
            outcomes = self.outcomes() | {cell.key: outcome.model_copy(deep=True)}
            self._lines.pop(cell.key, None)
            for key in outcomes.keys() - self._lines.keys():
                line = {"format": Version.GRID_RESULTS, "cell": key, **outcomes[key].model_dump()}
                self._lines[key] = json.dumps(line) + "\n"
            content = "".join(self._lines[key] for key in sorted(outcomes)).encode()
            write_atomic(self.records, content)
            self._outcomes = outcomes
            self._content = content

    def outcomes_of(self, cells: Iterable[Cell], data_hash: str | None = None) -> dict[str, Outcome]:
        """Read the records that count for `cells`. A grid may grow, but another grid's results are refused."""
        by_key = {cell.key: cell for cell in cells}
        found = {}
        for key, outcome in self.outcomes().items():
            if data_hash is None and outcome.holds_work:
                data_hash = outcome.data
            mismatch = outcome.mismatch(by_key[key], data_hash) if key in by_key else "is not in this grid"
            if mismatch is None:
                found[key] = outcome
            elif outcome.holds_work:
                raise InputError(
                    f"{self.records} holds another grid's results: {key} {mismatch}. Change the grid to match, "
                    "choose another --out, or delete the lines that no longer belong."
                )
        return found
