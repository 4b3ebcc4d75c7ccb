"""`octfl data`: fetching scans from a PACS, checking a data folder, and splitting one into sites."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import octfl
from octfl.cli.common import DataFolder, LabelTable, ReadingFile, command_group, pairs, print_line
from octfl.common.errors import InputError
from octfl.common.text import counted, printable, some, table

if TYPE_CHECKING:
    from octfl.data.inventory.check import DataReport

app = command_group("Fetch scans from a PACS, check a data folder, or split one into a federation.")
_JSON_KEYS = ("samples", "patients", "classes", "skipped", "problems")
_MAX_SERIES_SHOWN = 30


def _print_totals(report: "DataReport") -> None:
    outcomes = [f"{report.files[outcome]} {outcome}" for outcome in ("loaded", "skipped", "refused")]
    if report.files["describing"]:
        outcomes.append(f"{report.files['describing']} describing the scans")
    scans = f"{counted(report.samples, 'scan')} of {counted(report.patients, 'patient')}"
    files = counted(sum(report.files.values()), "file")
    print(f"{scans}. {files}: {', '.join(outcomes)}.")
    print(printable(" ".join(report.notes)), end="\n\n")


def _print_classes(report: "DataReport") -> None:
    rows: list[tuple[object, ...]] = [("class", "scans", "patients")]
    rows += [(name, count, report.class_patients[name]) for name, count in report.classes.items()]
    unlabelled = report.samples - sum(report.classes.values())
    if unlabelled:
        rows.append(("(no label)", unlabelled, ""))
    print(table(rows), end="\n\n")


def _print_series(report: "DataReport") -> None:
    series = list(report.series.items())
    rows = series[:_MAX_SERIES_SHOWN]
    if len(series) > _MAX_SERIES_SHOWN:
        rows.append(("(others)", sum(count for _, count in series[_MAX_SERIES_SHOWN:])))
    if rows:
        print(table([("series ('skip_series' leaves some out)", "scans"), *rows]), end="\n\n")


def _print_unread_files(report: "DataReport") -> None:
    refused_files = set(report.refused)
    skipped: dict[str, list[str]] = defaultdict(list)
    refused: dict[str, list[str]] = defaultdict(list)
    for item in report.skipped:
        by_reason = refused if item["file"] in refused_files else skipped
        by_reason[item["reason"]].append(item["file"])
    for reason, files in skipped.items():
        print_line(f"Skipped {counted(len(files), 'file')} ({some(files, 5)}): {reason}.")
    for reason, files in refused.items():
        print_line(f"Refused {counted(len(files), 'file')} ({some(files, 20)}): {reason}.")


def _print_report(report: "DataReport") -> None:
    _print_totals(report)
    _print_classes(report)
    _print_series(report)
    _print_unread_files(report)
    for problem in report.problems:
        print_line(f"Problem: {problem}")
    if not report.problems:
        print("No problems found.")


@app.command()
def check(
    data: DataFolder,
    labels: LabelTable = None,
    reading: ReadingFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, with every skipped file.")] = False,
    listing: Annotated[
        Path | None, typer.Option("--list", metavar="FILE.csv", help="List every scan and file, with its outcome.")
    ] = None,
    preview: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw sample scans of each class after preprocessing.")
    ] = None,
    prepare: Annotated[str, typer.Option(help="The preview's preprocessing: retina, retina-mm or paper.")] = "retina",
    image_size: Annotated[int, typer.Option(help="The preview's image size, in pixels.")] = 80,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Print a suggested reading.yaml that would fix the problems.")
    ] = False,
) -> None:
    """Report a data folder's scans, patients, classes and problems."""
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
def fetch(
    url: Annotated[str, typer.Argument(metavar="URL", help="The PACS's DICOMweb root, as in https://HOST/dicom-web.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new data folder, or one that an earlier fetch filled.")],
    patients: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Patient ids: one on each line, or a table's patient column.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="The first study date, as in 2024-03-31.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last study date.")] = None,
    ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The hospital's certificate authority, as PEM.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds a bearer token, in place of OCTFL_PACS_TOKEN.")
    ] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="The account, in place of OCTFL_PACS_USER.")] = None,
    password_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds its password, in place of OCTFL_PACS_PASSWORD.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long the PACS may be silent.")] = 60,
) -> None:
    """Mirror a PACS's OCT scans into a data folder. A second call fetches only what is new."""
    fetched = octfl.fetch_data(
        url,
        out=out,
        patients=patients,
        since=since,
        until=until,
        ca=ca,
        user=user,
        token_file=token_file,
        password_file=password_file,
        timeout=timeout,
    )
    if fetched.new or fetched.present or fetched.withdrawn:
        print_line(f"Fetched {counted(fetched.new, 'new file')} into {out}, which had {fetched.present:,} already.")
    else:
        print("The PACS lists no ophthalmic tomography for those patients and dates, so nothing was fetched.")
    if fetched.withdrawn:
        print(f"Left out {counted(fetched.withdrawn, 'file')} of patients who have withdrawn.")
    if fetched.patients_without_scans:
        missing = fetched.patients_without_scans
        print_line(f"Found no scan of {counted(len(missing), 'listed patient')}: {some(missing, 20)}.")
    if fetched.gone:
        print(f"Gone from the PACS: {counted(len(fetched.gone), 'file')}. Runs use each until you delete it:")
        for file in fetched.gone:
            print_line(f"  {out / file}")


@app.command()
def split(
    data: DataFolder,
    out: Annotated[Path, typer.Option(metavar="FED", help="The new federation folder.")],
    sites: Annotated[int, typer.Option(help="The number of sites.")] = 5,
    alpha: Annotated[
        float, typer.Option(help="The Dirichlet concentration. Smaller values skew the sites' class mixes more.")
    ] = 0.5,
    noisy_share: Annotated[float, typer.Option(help="The share of sites that get wrong labels.")] = 0.6,
    noise: Annotated[
        str, typer.Option(help="The noise type: symmetric, asymmetric, look-alike, ordinal, patient or hardest.")
    ] = "symmetric",
    rate: Annotated[float, typer.Option(help="The noise rate: the share of wrong labels at a noisy site.")] = 0.6,
    transition: Annotated[
        list[str] | None, typer.Option(metavar="FROM=TO", help="Allow only this mislabelling. May be repeated.")
    ] = None,
    test_share: Annotated[float, typer.Option(help="The share of scans for the test set.")] = 0.2,
    labelled_share: Annotated[float, typer.Option(help="The share of patients who keep their labels.")] = 1.0,
    cases: Annotated[
        int | None, typer.Option(metavar="N", help="Assemble volumes of about N B-scans, with one label each.")
    ] = None,
    own_looks: Annotated[
        bool, typer.Option("--own-looks", help="Redraw each site's scans as another scanner or export would.")
    ] = False,
    seed: Annotated[int, typer.Option(help="The random seed of the split and the noise.")] = 0,
    labels: LabelTable = None,
    reading: ReadingFile = None,
) -> None:
    """Split labelled scans into sites by patient, and add label noise."""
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
        own_looks=own_looks,
        seed=seed,
        transitions=transitions or None,
        labels=labels,
        reading=reading,
    )
    classes = next(iter(folders.values())).classes
    rows: list[list[object]] = [["folder", "assembled cases" if cases else "scans", *classes, "wrong labels"]]
    if labelled_share < 1:
        rows[0].append("unlabelled")
    if own_looks:
        rows[0].append("look")
    for name, folder in folders.items():
        row = [name, sum(folder.classes.values()), *folder.classes.values(), folder.wrong]
        if labelled_share < 1:
            row.append(folder.unlabelled)
        if own_looks:
            row.append(folder.look or "the sites'")
        rows.append(row)
    print(table(rows))
