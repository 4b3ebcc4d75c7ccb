"""`octfl report` and `octfl bench`: a run's report, and the comparison of methods over a grid."""

from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import Assignments, collect_settings, print_line
from octfl.common.errors import InputError, RunError

_BENCH_OPTIONS = ("grid", "data", "shard", "dry_run", "retry_failed", "keep_runs")


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]) -> None:
    """Rebuild a run's report.html."""
    print_line(octfl.write_report(run))


def bench(
    grid: Annotated[str, typer.Argument(metavar="GRID", help="A YAML grid, or the name of a built-in one.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The results folder. Reuse it to resume a grid.")],
    data: Annotated[Path | None, typer.Option("--data", metavar="DATA", help="Use this data folder instead.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run only shard I of N of the grid's cells.")] = None,
    device: Annotated[str | None, typer.Option(help="The compute device: auto, cpu, cuda or cuda:N.")] = None,
    assignments: Assignments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the remaining time.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Also run the cells that failed.")] = False,
    keep_runs: Annotated[bool, typer.Option("--keep-runs", help="Keep the splits, models and audit logs.")] = False,
) -> None:
    """Compare methods over a grid of splits, noise and seeds."""
    settings = collect_settings(assignments, device=device)
    for key in _BENCH_OPTIONS:
        if key in settings:
            raise InputError(f"'{key}' is not a setting. See 'octfl bench --help' for how to pass it.")
    result = octfl.bench(
        grid,
        out=out,
        data=data,
        shard=shard,
        dry_run=dry_run,
        retry_failed=retry_failed,
        keep_runs=keep_runs,
        **settings,
    )
    for line in result.text.splitlines():
        print_line(line)
    if result.failures:
        raise RunError(
            f"Cells without a result: {result.failures}. {out / 'tables.md'} says why, and --retry-failed runs them "
            "again."
        )
