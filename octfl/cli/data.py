"""`octfl data`: checking a data folder, and splitting one into sites."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import octfl
from octfl.cli.common import ReadingFile, group, pairs
from octfl.common.errors import InputError
from octfl.common.text import counted, printable, some, table

if TYPE_CHECKING:
    from octfl.data.inventory.check import DataReport

app = group("Check a data folder, or split one into a federation.")
Data = Annotated[Path, typer.Argument(metavar="DATA", help="Class folders, or any tree with labels.csv.")]
Labels = Annotated[Path | None, typer.Option(metavar="FILE", help="The label table, if not DATA/labels.csv.")]
_JSON_KEYS = ("samples", "patients", "classes", "skipped", "problems")
_MOST_SERIES = 30


def _print_report(report: "DataReport") -> None:
    files = report.files
    outcomes = [f"{files[name]} {name}" for name in ("loaded", "skipped", "refused")]
    outcomes += [f"{files['describing']} describing the scans"] * bool(files["describing"])
    print(f"{counted(report.samples, 'scan')} of {counted(report.patients, 'patient')}.", end=" ")
    print(f"{counted(sum(files.values()), 'file')}: {', '.join(outcomes)}.")
    print(printable(" ".join(report.notes)), end="\n\n")
    rows: list[tuple[object, ...]] = [(name, n, report.class_patients[name]) for name, n in report.classes.items()]
    if unlabelled := report.samples - sum(report.classes.values()):
        rows.append(("(no label)", unlabelled, ""))
    print(table([("class", "scans", "patients"), *rows]), end="\n\n")
    if series := list(report.series.items()):
        rest = [("(others)", sum(n for _, n in series[_MOST_SERIES:]))] * (len(series) > _MOST_SERIES)
        print(table([("series ('skip_series' leaves some out)", "scans"), *series[:_MOST_SERIES], *rest]), end="\n\n")
    by_reason, refused = defaultdict(list), set(report.refused)
    for item in report.skipped:
        by_reason["Refused" if item["file"] in refused else "Skipped", item["reason"]].append(item["file"])
    lines = [
        f"{outcome} {counted(len(names), 'file')} ({some(names, 20 if outcome == 'Refused' else 5)}): {reason}."
        for (outcome, reason), names in sorted(by_reason.items(), key=lambda item: item[0][0], reverse=True)
    ]
    lines += [f"Problem: {problem}" for problem in report.problems] or ["No problems found."]
    print("\n".join(map(printable, lines)))


@app.command()
def check(
    data: Data,
    labels: Labels = None,
    reading: ReadingFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every skipped file.")] = False,
    listing: Annotated[
        Path | None, typer.Option("--list", metavar="FILE.csv", help="Write the outcome of every scan and file.")
    ] = None,
    preview: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw scans of each class as the network will see them.")
    ] = None,
    prepare: Annotated[str, typer.Option(help="The preview's preparation: retina, retina-mm or paper.")] = "retina",
    image_size: Annotated[int, typer.Option(help="The side of the preview's scans.")] = 80,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Print a reading.yaml that would settle the problems, for you to confirm.")
    ] = False,
) -> None:
    """Say what a data folder holds, and what is wrong with it."""
    if suggest:
        if as_json or listing or preview:
            raise InputError("--suggest prints YAML in place of the report. Drop --json, --list and --preview.")
        print(octfl.suggest_reading(data, labels=labels, reading=reading), end="")
        return
    report = octfl.check_data(
        data,
        labels=labels,
        reading=reading,
        listing=listing,
        preview=preview,
        prepare=prepare,  # type: ignore[arg-type]
        image_size=image_size,
    )
    if as_json:
        print(json.dumps({key: getattr(report, key) for key in _JSON_KEYS}, indent=2))
    else:
        _print_report(report)


@app.command()
def split(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FED", help="The new federation folder.")],
    sites: Annotated[int, typer.Option(help="How many sites.")] = 5,
    alpha: Annotated[float, typer.Option(help="The smaller, the more the sites' class mixes differ.")] = 0.5,
    noisy_share: Annotated[float, typer.Option(help="The share of sites that get wrong labels.")] = 0.6,
    noise: Annotated[
        str, typer.Option(help="symmetric, asymmetric, look-alike, ordinal, patient or hardest.")
    ] = "symmetric",
    rate: Annotated[float, typer.Option(help="The share of labels that change at a noisy site.")] = 0.6,
    transition: Annotated[
        list[str] | None, typer.Option(metavar="FROM=TO", help="Allow only these mistakes. May be repeated.")
    ] = None,
    test_share: Annotated[float, typer.Option(help="The share of scans for the test set.")] = 0.2,
    labelled_share: Annotated[float, typer.Option(help="The share of patients who keep their labels.")] = 1.0,
    cases: Annotated[
        int | None, typer.Option(metavar="N", help="Assemble eyes of about N slices, with one diagnosis each.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the split and the noise.")] = 0,
    labels: Labels = None,
    reading: ReadingFile = None,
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
        labelled_share=labelled_share,
        cases=cases,
        seed=seed,
        transitions=transitions or None,
        labels=labels,
        reading=reading,
    )
    rows: list[tuple[object, ...]]
    rows = [(name, sum(f.classes.values()), *f.classes.values(), f.wrong) for name, f in folders.items()]
    rows.insert(
        0, ("folder", "assembled cases" if cases else "scans", *next(iter(folders.values())).classes, "wrong labels")
    )
    if labelled_share < 1:
        bare = ["unlabelled", *(folder.unlabelled for folder in folders.values())]
        rows = [(*row, cell) for row, cell in zip(rows, bare, strict=True)]
    print(table(rows))
