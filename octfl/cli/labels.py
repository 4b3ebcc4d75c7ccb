"""`octfl labels`: exporting a site's labels, and recording a person's decision on one."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import ReadingFile, Reason, StateFolder, command_group, print_line
from octfl.cli.runs import note_simulated_site
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted
from octfl.storage.files import write_csv

app = command_group("Export a site's labels, record a decision on one, or list those to review or grade.")
RunId = Annotated[str | None, typer.Option(metavar="ID", help="The run's id. [default: the latest run]")]
_LABEL_COLUMNS = ["original_label", "label", "source"]


def _print_csv(records: Iterable[Any], columns: list[str]) -> None:
    rows = ([getattr(record, column) for column in columns] for record in records)
    write_csv(sys.stdout, [columns, *rows])


def _print_counts(records: Iterable[Any]) -> None:
    counts = Counter((record.original_label or "", record.label or "", record.source) for record in records)
    rows = [[*group, count] for group, count in sorted(counts.items())]
    write_csv(sys.stdout, [[*_LABEL_COLUMNS, "scans"], *rows])


@app.command()
def export(
    state: StateFolder,
    run: RunId = None,
    round: Annotated[int | None, typer.Option(metavar="N", help="Export the labels as of the end of round N.")] = None,
    entry: Annotated[int | None, typer.Option(metavar="N", help="Export the labels as of audit log entry N.")] = None,
    heads: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Export and verify the labels that a model.json or audit-heads.jsonl records."
        ),
    ] = None,
    held_back: Annotated[bool, typer.Option("--held-back", help="Only the scans of the locked test set.")] = False,
    patients: Annotated[bool, typer.Option("--patients", help="Add a column of patient ids.")] = False,
    counts: Annotated[bool, typer.Option("--counts", help="Print only counts of scans by class and source.")] = False,
    table: Annotated[
        bool, typer.Option("--table", help="Write a copy of the site's label table, with the labels in new columns.")
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="With --table: a new .csv or .xlsx file.")] = None,
    label_table: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="With --table: the label table, if it has moved.")
    ] = None,
    reading: ReadingFile = None,
) -> None:
    """Print a run's final labels as CSV, with reviewers' decisions applied."""
    if table:
        if heads or held_back or patients or counts or round is not None or entry is not None:
            raise InputError(
                "--table gives a run's final labels. Drop --round, --entry, --heads, --held-back, --patients, --counts."
            )
        count = octfl.export_table(state, out=out, run=run, labels=label_table, reading=reading)
        log.info("A person or a method has set the label of %s.", counted(count, "scan"))
        return
    if out or label_table or reading:
        raise InputError("--out, --labels and --reading go with --table. Add it, or drop them.")
    if counts and patients:
        raise InputError("--counts and --patients cannot be combined. Drop one.")
    records = octfl.export_labels(state, run=run, round=round, entry=entry, heads=heads, held_back=held_back)
    if counts:
        _print_counts(records)
        return
    columns = ["file", "frame", *_LABEL_COLUMNS]
    if patients:
        columns.append("patient")
    _print_csv(records, columns)


@app.command()
def suspects(state: StateFolder, run: RunId = None) -> None:
    """Print the site's labels as CSV, most doubtful first. The first 5% are in the review queue."""
    _print_csv(octfl.list_suspects(state, run=run), ["file", "frame", "label", "likely_label", "doubt"])


@app.command("to-grade")
def to_grade(state: StateFolder, run: RunId = None) -> None:
    """Print as CSV the unlabelled scans that are most worth grading, best first."""
    scans = octfl.scans_to_grade(state, run=run)
    _print_csv(scans, ["rank", "file", "frame", "scan"])
    if not scans:
        log.info("No scan is waiting. A run of concord-fast lists them, at a site that has unlabelled scans.")


@app.command()
def decide(
    state: StateFolder,
    scan: Annotated[str, typer.Argument(metavar="SCAN", help="The scan's id, or its path in the data folder.")],
    decision: Annotated[str, typer.Argument(metavar="DECISION", help="accept, keep, relabel, exclude or undo.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="The person who decides.")],
    reason: Reason,
    label: Annotated[str | None, typer.Option(help="The class, for accept and relabel.")] = None,
    run: RunId = None,
) -> None:
    """Accept a proposed label or overrule a method. The decision applies to all later runs."""
    new_label = octfl.decide(state, scan, decision, by=by, reason=reason, label=label, run=run)  # type: ignore[arg-type]
    if new_label:
        print_line(f"Logged. The scan's label is now {new_label}.")
    else:
        print("Logged. The scan is now left out of training.")
    note_simulated_site(state)
