"""`octfl data`."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import group, pairs
from octfl.text import printable, some, table

app = group("Check a data folder, or split one into a federation.")
Data = Annotated[Path, typer.Argument(metavar="DATA", help="Class folders, or any tree with labels.csv.")]


@app.command()
def check(
    data: Data,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The label table, if not DATA/labels.csv.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every skipped file.")] = False,
) -> None:
    """Say what a data folder holds, and what is wrong with it."""
    report = octfl.check_data(data, labels=labels)
    if as_json:
        print(json.dumps({key: value for key, value in asdict(report).items() if key != "notes"}, indent=2))
        return
    by_reason = defaultdict(list)
    for item in report.skipped:
        by_reason[item["reason"]].append(item["file"])
    print(printable(f"{report.samples} scans of {report.patients} patients. {' '.join(report.notes)}"), end="\n\n")
    print(table([("class", "scans"), *report.classes.items()]), end="\n\n")
    lines = [f"Skipped {some(files, 20)}: {reason}." for reason, files in by_reason.items()]
    lines += [f"Problem: {problem}" for problem in report.problems] or ["No problems found."]
    print("\n".join(map(printable, lines)))


@app.command()
def split(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FED", help="The new federation folder.")],
    sites: Annotated[int, typer.Option(help="How many sites.")] = 5,
    alpha: Annotated[float, typer.Option(help="The smaller, the more the sites' class mixes differ.")] = 0.5,
    noisy_share: Annotated[float, typer.Option(help="The share of sites that get wrong labels.")] = 0.6,
    noise: Annotated[str, typer.Option(help="symmetric, asymmetric, ordinal, patient or hardest.")] = "symmetric",
    rate: Annotated[float, typer.Option(help="The share of labels that change at a noisy site.")] = 0.6,
    transition: Annotated[
        list[str] | None, typer.Option(metavar="FROM=TO", help="Allow only these mistakes. May be repeated.")
    ] = None,
    test_share: Annotated[float, typer.Option(help="The share of scans for the test set.")] = 0.2,
    seed: Annotated[int, typer.Option(help="Decides the split and the noise.")] = 0,
) -> None:
    """Split labelled scans into sites by patient, and make some labels wrong."""
    transitions: dict[str, Any] = defaultdict(list)
    for source, target in pairs(transition, "--transition"):
        transitions[source].append(target)
    folders = octfl.split_data(
        data,
        out=out,
        sites=sites,
        alpha=alpha,
        noisy_share=noisy_share,
        noise=noise,  # type: ignore[arg-type]
        rate=rate,
        test_share=test_share,
        seed=seed,
        transitions=transitions or None,
    )
    rows = [(name, sum(f.classes.values()), *f.classes.values(), f.wrong) for name, f in folders.items()]
    print(table([("folder", "scans", *next(iter(folders.values())).classes, "wrong labels"), *rows]))
