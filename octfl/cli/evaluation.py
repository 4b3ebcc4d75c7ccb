"""`octfl evaluate`: scoring a model, and formatting its scores as text."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import DataFolder, Device, HealthyClass, LabelTable, ModelSource, ReadingFile
from octfl.common.text import counted, printable, table
from octfl.reporting.wording import with_interval

Scores = Mapping[str, Any]


def _accuracy_table(scores: Scores) -> str:
    measures = ["accuracy", "balanced_accuracy"]
    if scores["unknown_classes"]:
        measures.append("accuracy_on_known_classes")
    return table([(measure.replace("_", " "), with_interval(scores, measure)) for measure in measures])


def _class_table(scores: Scores) -> str:
    rows = [("class", f"{scores['unit']}s", "patients", "sensitivity", "specificity", "AUC")]
    for name, class_scores in scores["classes"].items():
        rows.append(
            (
                f"{name} (unknown)" if name in scores["unknown_classes"] else name,
                class_scores["samples"],
                class_scores["patients"],
                with_interval(class_scores, "sensitivity"),
                with_interval(class_scores, "specificity"),
                with_interval(class_scores, "auc", ".3f"),
            )
        )
    return table(rows)


def _confusion_table(confusion: Mapping[str, Mapping[str, int]]) -> str:
    predicted_classes = next(iter(confusion.values())).keys()
    rows = [(label, *counts.values()) for label, counts in confusion.items() if any(counts.values())]
    return table([("label \\ predicted", *predicted_classes), *rows])


def _referral_table(referral: Scores) -> str:
    rule = (f"referral of {', '.join(referral['referable'])}", f"from a probability of {referral['threshold']:.3g}")
    names = {"sensitivity": "sensitivity", "specificity": "specificity", "ppv": "PPV", "npv": "NPV"}
    rates = [(name, with_interval(referral, measure)) for measure, name in names.items()]
    return table([rule, *rates, ("AUC", with_interval(referral, "auc", ".3f"))])


def _calibration_table(calibration: Scores) -> str:
    return table(
        [
            ("expected calibration error", with_interval(calibration, "expected_calibration_error")),
            ("Brier score", with_interval(calibration, "brier_score", ".3f")),
        ]
    )


def _reliability_table(bins: list[Scores], unit: str) -> str:
    rows = [("top probability", f"{unit}s", "mean", "accuracy")]
    for row in bins:
        bounds = f"{row['low']:.0%} to {row['high']:.0%}"
        rows.append((bounds, row["samples"], f"{row['confidence']:.1%}", with_interval(row, "accuracy")))
    return table(rows)


def _format_scores(scores: Scores) -> str:
    size = f"{counted(scores['samples'], scores['unit'])} of {counted(scores['patients'], 'patient')}"
    paragraphs = [
        f"{size}. In brackets are 95% confidence intervals, clustered by patient.",
        _accuracy_table(scores),
        _class_table(scores),
        _confusion_table(scores["confusion"]),
        *([_referral_table(scores["referral"])] if "referral" in scores else []),
        _calibration_table(scores["calibration"]),
        _reliability_table(scores["calibration"]["reliability"], scores["unit"]),
    ]
    if scores["notes"]:
        paragraphs.append("\n".join(printable(note) for note in scores["notes"]))
    return "\n\n".join(paragraphs)


def evaluate(
    source: ModelSource,
    data: DataFolder,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    per_volume: Annotated[bool, typer.Option("--per-volume", help="Score one prediction per volume.")] = False,
    healthy: HealthyClass = None,
    labels: LabelTable = None,
    reading: ReadingFile = None,
    device: Device = "auto",
) -> None:
    """Score a model on labelled scans: accuracy, per-class sensitivity, specificity and AUC, and calibration."""
    scores = octfl.evaluate(
        source, data, labels=labels, per_volume=per_volume, healthy=healthy, device=device, reading=reading
    )
    print(json.dumps(scores, indent=2) if as_json else _format_scores(scores))
