"""`octfl drift`: comparing new scans with earlier ones, and formatting the result as text."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import Device, ModelSource, ReadingFile
from octfl.common.text import table
from octfl.reporting.wording import listed, percent

_TESTS = {"features": "features", "classes": "predicted classes", "unsure": "share that is unsure"}


def _column(side: Mapping[str, Any]) -> dict[str, object]:
    shares = {f"predicted {name}": percent(share) for name, share in side["classes"].items()}
    return {"scans": side["scans"], "patients": side["patients"], **shares, "unsure": percent(side["unsure"])}


def _format_drift(found: Mapping[str, Any]) -> str:
    differing = [_TESTS[name] for name, test in found["tests"].items() if test["shifted"]]
    verdict = "No shift was found. That does not show that the model is right on the new scans."
    if differing:
        verdict = (
            f"The new scans differ in their {listed(differing)}. The scanner, its export or the patients may have "
            "changed. Label some new scans, and score the model on them with 'octfl evaluate'."
        )
    if found["data"]["unsure"] > found["reference"]["unsure"] and not found["tests"]["unsure"]["shifted"]:
        verdict += " More are unsure, as is usual if the model was trained on the earlier scans."
    tests = [
        (_TESTS[name], f"{test['score']:.3f}", f"{test['p_value']:.3f}", "yes" if test["shifted"] else "no")
        for name, test in found["tests"].items()
    ]
    new = _column(found["data"])
    sides = [(name, value, new[name]) for name, value in _column(found["reference"]).items()]
    return "\n\n".join(
        [verdict, table([("test", "shift", "p", "alarm"), *tests]), table([("", "earlier", "new"), *sides])]
    )


def drift(
    source: ModelSource,
    reference: Annotated[Path, typer.Argument(metavar="REFERENCE", help="A folder of earlier scans.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A folder of new scans. Labels are not needed.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    reading: ReadingFile = None,
    device: Device = "auto",
) -> None:
    """Test whether new scans differ from earlier ones, in features, predicted classes and the share that is unsure."""
    found = octfl.drift(source, reference, data, device=device, reading=reading)
    print(json.dumps(found, indent=2) if as_json else _format_drift(found))
