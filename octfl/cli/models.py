"""The commands that use a trained model."""

from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import group

model = group("Export a trained model.")
Source = Annotated[Path, typer.Argument(metavar="RUN_OR_MODEL", help="A run's folder, or a model folder.")]


def predict(source: Source, data: Annotated[Path, typer.Argument(metavar="DATA", help="Scans.")]) -> None:
    """Print each scan's predicted class and probabilities as CSV."""
    octfl.predict(source, data)


@model.command()
def export(source: Source, out: Annotated[Path, typer.Option(metavar="PATH", help="Where to write it.")]) -> None:
    """Write the model for another runtime."""
    octfl.export_model(source, out=out)
