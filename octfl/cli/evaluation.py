"""`octfl evaluate`, and its scores as text."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import ReadingFile
from octfl.cli.data import Data, Labels
from octfl.cli.models import Device, Healthy, Source
from octfl.common.text import counted, printable, table


def _figure(found: Mapping[str, Any], name: str, form: str = ".1%") -> str:
    """A measure with its interval, or a dash where it is undefined."""
    if found[name] is None:
        return "–"
    ends = found["intervals"][name]
    return f"{found[name]:{form}}" + (f" ({ends[0]:{form}} to {ends[1]:{form}})" if ends else "")


def _paragraphs(found: Mapping[str, Any]) -> Iterator[str]:
    unit, calibration, confusion = found["unit"], found["calibration"], found["confusion"]
    yield (
        f"{counted(found['samples'], unit)} of {counted(found['patients'], 'patient')}. "
        "In brackets are 95% intervals, by patient."
    )
    overall = ["accuracy", "balanced_accuracy", *["accuracy_on_known_classes"] * bool(found["unknown_classes"])]
    yield table([(name.replace("_", " "), _figure(found, name)) for name in overall])
    classes = [
        (
            name + " (unknown)" * (name in found["unknown_classes"]),
            *(scores["samples"], scores["patients"]),
            *(_figure(scores, "sensitivity"), _figure(scores, "specificity"), _figure(scores, "auc", ".3f")),
        )
        for name, scores in found["classes"].items()
    ]
    yield table([("class", f"{unit}s", "patients", "sensitivity", "specificity", "AUC"), *classes])
    counts = [(name, *row.values()) for name, row in confusion.items() if any(row.values())]
    yield table([("label \\ predicted", *next(iter(confusion.values()))), *counts])
    error, brier = f"{calibration['expected_calibration_error']:.1%}", _figure(calibration, "brier_score", ".3f")
    yield table([("expected calibration error", error), ("Brier score", brier)])
    bins = [
        (f"{row['low']:.0%} to {row['high']:.0%}", row["samples"], f"{row['confidence']:.1%}", _figure(row, "accuracy"))
        for row in calibration["reliability"]
    ]
    yield table([("top probability", f"{unit}s", "mean", "accuracy"), *bins])
    if found["notes"]:
        yield "\n".join(map(printable, found["notes"]))


def evaluate(
    source: Source,
    data: Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    per_volume: Annotated[bool, typer.Option("--per-volume", help="Score one answer for each volume.")] = False,
    healthy: Healthy = None,
    labels: Labels = None,
    reading: ReadingFile = None,
    device: Device = "auto",
) -> None:
    """Score a model on labelled scans: accuracy, each class against the rest, and calibration."""
    found = octfl.evaluate(
        source, data, labels=labels, per_volume=per_volume, healthy=healthy, device=device, reading=reading
    )
    print(json.dumps(found, indent=2) if as_json else "\n\n".join(_paragraphs(found)))
