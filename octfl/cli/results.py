"""The commands that turn runs into results that people read."""

from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import Sets, overrides
from octfl.common.errors import InputError, RunError
from octfl.common.text import printable

_OPTIONS = ("grid", "data", "shard", "dry_run", "retry_failed", "keep_runs")


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]) -> None:
    """Rebuild a run's report.html."""
    print(printable(str(octfl.write_report(run))))


def bench(
    grid: Annotated[str, typer.Argument(metavar="GRID", help="A YAML grid, or the name of a shipped one.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of results. A grid resumes in its own.")],
    data: Annotated[Path | None, typer.Option("--data", metavar="DATA", help="The scans, if not the grid's.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the Ith of N shares of the cells.")] = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")] = None,
    sets: Sets = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the time that is left.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Also run the cells that failed.")] = False,
    keep_runs: Annotated[bool, typer.Option("--keep-runs", help="Keep the splits, models and audit logs.")] = False,
) -> None:
    """Compare methods over a grid of splits, noise and seeds."""
    settings = overrides(sets, device=device)
    for key in settings.keys() & _OPTIONS:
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
    print("\n".join(map(printable, result.text.splitlines())))
    if result.failures:
        raise RunError(
            f"Cells without a result: {result.failures}. {out / 'tables.md'} says why, and --retry-failed runs them "
            "again."
        )
