"""A grid's folder of results. Shards merge by joining their `results.jsonl`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from octfl.common.errors import InputError
from octfl.experiments.grid.file import Cell
from octfl.federation.settings import OPERATIONAL
from octfl.reporting.lines import read_lines, write_lines
from octfl.storage.files import require_new
from octfl.storage.versions import Version


class Outcome(BaseModel):
    """The record of a cell's run. `data` is a hash of the scans, and `curve` pairs rounds with test accuracy."""

    status: Literal["running", "done", "failed", "refused"]
    method: str
    settings: dict[str, Any]
    data: str
    hardware: str
    seconds: float = 0
    message: str = ""
    scores: dict[str, float | None] = {}
    curve: list[tuple[int, float]] = []

    @property
    def kept(self) -> bool:
        """Whether the cell has work that must not be mixed with another grid's."""
        return self.status in ("done", "running")

    def differences(self, cell: Cell) -> list[str]:
        """List the settings that differ from what `cell` asks. One that only one release has does not count."""
        asked = json.loads(cell.settings.model_dump_json(exclude=OPERATIONAL)) | {"method": cell.method}
        used = self.settings | {"method": self.method}
        return [f"{k}={used[k]}, not {value}" for k, value in asked.items() if used.get(k, value) != value]


Outcomes = Mapping[str, Outcome]


class GridFolder:
    """A grid's folder. `results.jsonl` has a line for each cell begun, and is all that resuming and tables need.

    `cells/CONDITION/NAME/` is a cell's run. `.work/` holds locks, and the federations in use.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.records, self.work = root, root / "results.jsonl", root / ".work"
        try:
            require_new(root)
        except InputError:
            if not (self.records.exists() or self.work.is_dir()):
                raise

    def create(self) -> None:
        """Make the folder, which from then on counts as a grid's."""
        self.work.mkdir(parents=True, exist_ok=True)

    def run(self, cell: Cell) -> Path:
        """Return the cell's run folder."""
        return self.root / "cells" / cell.key

    def outcomes(self) -> dict[str, Outcome]:
        """Read the records by cell. Where files were joined, a finished cell outranks other lines for the same one."""
        found: dict[str, Outcome] = {}
        for number, line in enumerate(
            read_lines(self.records, Version.GRID_RESULTS) if self.records.exists() else [], 1
        ):
            try:
                key, outcome = str(line.pop("cell")), Outcome.model_validate(line)
            except (KeyError, ValidationError):
                raise InputError(f"{self.records}: record {number} is damaged. Delete it to run it again.") from None
            if key not in found or found[key].status != "done":
                found[key] = outcome
        return found

    def begun(self) -> dict[str, dict[str, Any]]:
        """Return the settings that each method or variant has been run with."""
        return {key.rpartition("/")[2]: outcome.settings for key, outcome in self.outcomes().items() if outcome.kept}

    def record(self, cell: Cell, outcome: Outcome) -> None:
        """Store a cell's record."""
        with FileLock(self.work / "results.lock"):
            outcomes = self.outcomes() | {cell.key: outcome}
            write_lines(
                self.records,
                ({"cell": key, **outcomes[key].model_dump()} for key in sorted(outcomes)),
                Version.GRID_RESULTS,
            )

    def outcomes_of(self, cells: Iterable[Cell], data: str | None = None) -> dict[str, Outcome]:
        """Read the records that count for `cells`. A grid may grow, but another grid's results are refused."""
        asked, found = {cell.key: cell for cell in cells}, {}
        for key, outcome in self.outcomes().items():
            data = data or (outcome.data if outcome.kept else None)
            if key not in asked:
                why = "is not in this grid"
            elif differences := outcome.differences(asked[key]):
                why = f"was run with {differences[0]}"
            elif data and outcome.data != data:
                why = "was run on other scans or labels"
            else:
                found[key] = outcome
                continue
            if outcome.kept:
                raise InputError(
                    f"{self.records} holds another grid's results: {key} {why}. Choose another --out, or delete "
                    "the lines that no longer belong."
                )
        return found
