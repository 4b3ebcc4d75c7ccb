"""The commands that turn runs into results that people read."""

from pathlib import Path
from typing import Annotated

import typer

import octfl


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]) -> None:
    """Rebuild a run's report.html."""
    octfl.write_report(run)


def bench(
    grid: Annotated[str, typer.Argument(metavar="GRID", help="A YAML grid.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of results.")],
) -> None:
    """Compare methods over a grid of splits, noise and seeds."""
    octfl.bench(grid, out=out)
