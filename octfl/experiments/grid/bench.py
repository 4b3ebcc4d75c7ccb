"""`octfl bench`: methods side by side, over splits, kinds of noise and seeds."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock

from octfl.common.errors import InputError
from octfl.common.startup import importing
from octfl.experiments.grid.cells import Cell, Grid
from octfl.experiments.grid.file import read_grid
from octfl.experiments.grid.folder import GridFolder, Outcomes
from octfl.experiments.grid.runner import Runner, SourceData
from octfl.experiments.grid.tables import cell_rows, grouped, tables, write_tables
from octfl.storage.files import require_outside

_WITHOUT_RESULT = ("failed", "refused")
_SECONDS_BETWEEN_TABLES = 60


@dataclass(frozen=True)
class Bench:
    """A grid's result: the rows of `results.csv`, the tables or a dry run's estimate, and the shard's failures."""

    rows: list[dict[str, Any]]
    text: str
    failures: int


def _shard_of(cells: list[Cell], shard: str | None) -> list[Cell]:
    """Select the cells of shard `I/N`, in the grid's order."""
    if shard is None:
        return cells
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(shard))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {shard} cannot be used. Write I/N with I from 1 to N, such as 2/4.")
    number, count = map(int, match.groups())
    by_method = sorted(cells, key=lambda cell: cell.name)  # so that a slow method is spread over the shards
    chosen = {cell.key for cell in by_method[number - 1 :: count]}
    return [cell for cell in cells if cell.key in chosen]


def _cells_to_run(cells: Sequence[Cell], outcomes: Outcomes, retry_failed: bool) -> list[Cell]:
    run_again = ("running", *_WITHOUT_RESULT) if retry_failed else ("running",)
    return [cell for cell in cells if cell.key not in outcomes or outcomes[cell.key].status in run_again]


def _write_results(folder: GridFolder, grid: Grid, *, plots: bool) -> list[dict[str, Any]]:
    """Write the tables, and optionally the plots, of all that the folder holds. Returns the rows of `results.csv`."""
    with FileLock(folder.work / "tables.lock"):
        outcomes = folder.outcomes_of(grid.cells)
        rows = cell_rows(grid.cells, outcomes)
        write_tables(folder.root, grid, rows)
        if plots:
            from octfl.experiments.grid.plots import write_plots  # Matplotlib is slow to import

            write_plots(folder.root / "plots", grouped(grid.cells, rows), outcomes)
    return rows


def bench(
    grid: str | PathLike[str],
    *,
    out: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    shard: str | None = None,
    dry_run: bool = False,
    retry_failed: bool = False,
    keep_runs: bool = False,
    **settings: Any,
) -> Bench:
    """Run the cells of a grid that `out` lacks, and write CSV, tables and plots of all that it then holds.

    With one seed, every method gets the same split, wrong labels and initial weights. A cell that fails, or that its
    method refuses, is recorded, and the grid goes on.

    Args:
        grid: A YAML file, or the name of one in `grids/`.
        out: A new folder, or this grid's own from before. Several processes may share it.
        data: The data folder, which outranks the grid's `data`. It is only read.
        shard: `I/N` runs the Ith of N equal shares of the cells. I counts from 1.
        dry_run: Estimate the time that is left, and write nothing to `out`.
        retry_failed: Also run the cells that failed or were refused before.
        keep_runs: Keep the federations, and each run's model, checkpoint and audit logs.
        **settings: Single settings, such as `device="cpu"`, for every method that has them.

    Raises:
        InputError: The grid, the data or `out` cannot be used.
    """
    folder = GridFolder(Path(out))
    plan = read_grid(grid, settings, folder.pinned_settings())
    shard_cells = _shard_of(plan.cells, shard)
    source = plan.data if data is None else Path(data)
    outcomes = folder.outcomes_of(plan.cells)
    scans = None
    if source and (data is not None or _cells_to_run(shard_cells, outcomes, retry_failed)):
        require_outside(folder.root, source)
        scans = SourceData(source)
        outcomes = folder.outcomes_of(plan.cells, scans.hash)
    todo = _cells_to_run(shard_cells, outcomes, retry_failed)
    with importing():  # only now, so that a wrong setting is refused without waiting for PyTorch
        from octfl.experiments.grid.cost import estimate
        from octfl.training.device import choose_compute

    if dry_run:
        cost = estimate(plan.cells, todo, outcomes, scans.count if scans else None)
        return Bench(cell_rows(plan.cells, outcomes), cost, failures=0)
    if todo and not scans:
        raise InputError(f"{len(todo)} cells are left to run, and {grid} names no data folder. Pass --data.")
    for device in {cell.settings.device for cell in todo}:
        choose_compute(device)

    folder.create()
    if scans:
        runner = Runner(folder, scans, keep_runs)
        tables_due = time.monotonic()
        for number, cell in enumerate(todo, 1):
            runner.run(cell, outcomes.get(cell.key), f"Cell {number} of {len(todo)}: {cell}")
            if number == len(todo) or todo[number].condition != cell.condition:
                runner.delete_federation(cell)
            if time.monotonic() >= tables_due:
                _write_results(folder, plan, plots=False)
                tables_due = time.monotonic() + _SECONDS_BETWEEN_TABLES
    rows = _write_results(folder, plan, plots=True)
    status = {cell.key: row["status"] for cell, row in zip(plan.cells, rows, strict=True)}
    failures = sum(status[cell.key] in _WITHOUT_RESULT for cell in shard_cells)
    return Bench(rows, tables(plan, rows), failures)
