"""The commands that use a trained model."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import ReadingFile, group
from octfl.common.text import printable

model = group("Export a trained model.")
Source = Annotated[Path, typer.Argument(metavar="RUN_OR_MODEL", help="A run's folder, or a model folder.")]
Healthy = Annotated[
    str | None, typer.Option(metavar="CLASS", help="Judge a volume by the three scans least like this class.")
]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda:N.")]


def predict(
    source: Source,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A scan, or a folder of them. It needs no labels.")],
    per_volume: Annotated[
        bool, typer.Option("--per-volume", help="One row for each volume, by the model's rule.")
    ] = False,
    healthy: Healthy = None,
    device: Device = "auto",
    reading: ReadingFile = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add the patient, the eye, and whether a scan is unsure or unfamiliar.")
    ] = False,
    heatmaps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for pictures of where the evidence lies.")
    ] = None,
) -> None:
    """Print each scan's predicted class and probabilities as CSV."""
    octfl.predict(
        source,
        data,
        per_volume=per_volume,
        healthy=healthy,
        device=device,
        reading=reading,
        details=details,
        heatmaps=heatmaps,
    ).write_csv(sys.stdout)


@model.command()
def export(
    source: Source,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A new folder, or for ONNX a file NAME.onnx.")],
    format: Annotated[str, typer.Option(help="onnx or monai-bundle.")] = "onnx",
) -> None:
    """Write the model for another runtime, with its preparation and a model card."""
    card = octfl.export_model(source, out=out, format=format)  # type: ignore[arg-type]
    print(printable(f"The model is in {out}. Its card, {card}, says how to run it."))
