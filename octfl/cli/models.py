"""`octfl predict` and `octfl model`: using a trained model."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import Device, HealthyClass, ModelSource, ReadingFile, command_group, print_line

app = command_group("Export a trained model.")


def predict(
    source: ModelSource,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A scan or a folder of scans. Labels are not needed.")],
    per_volume: Annotated[
        bool, typer.Option("--per-volume", help="Print one prediction per volume, by the model's volume rule.")
    ] = False,
    healthy: HealthyClass = None,
    device: Device = "auto",
    reading: ReadingFile = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add the patient, the eye, and flags for uncertain or unfamiliar scans.")
    ] = False,
    heatmaps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a heat map of each prediction to this new folder.")
    ] = None,
) -> None:
    """Print each scan's predicted class and probabilities as CSV."""
    predictions = octfl.predict(
        source,
        data,
        per_volume=per_volume,
        healthy=healthy,
        device=device,
        reading=reading,
        details=details,
        heatmaps=heatmaps,
    )
    predictions.write_csv(sys.stdout)


@app.command()
def export(
    source: ModelSource,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A new folder, or for ONNX a file NAME.onnx.")],
    format: Annotated[str, typer.Option(help="The export format: onnx or monai-bundle.")] = "onnx",
) -> None:
    """Export a model for another runtime, with its preprocessing and a model card."""
    card = octfl.export_model(source, out=out, format=format)  # type: ignore[arg-type]
    print_line(f"The model is in {out}. Its card, {card}, says how to run it.")
