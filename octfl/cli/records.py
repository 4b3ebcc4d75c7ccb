"""`octfl labels` and `octfl audit`: a site's labels and their history."""

import json
import sys
from collections import Counter
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import ReadingFile, group
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, printable
from octfl.storage.files import write_csv

labels = group("Export a site's labels, decide on one, or list the scans to grade.")
audit = group("Verify, read or export a site's audit log, or revert edits.")
State = Annotated[Path, typer.Argument(metavar="STATE", help="A site's state folder.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="The run. [default: the latest]")]
Reason = Annotated[str, typer.Option(help="Why. It goes into the log, so name no patient.")]
OnlyScan = Annotated[str | None, typer.Option(help="Only this scan: its id, or its path from the data folder.")]
OnlyRun = Annotated[str | None, typer.Option(metavar="ID", help="Only this run.")]
OnlyActor = Annotated[str | None, typer.Option(help="Only this method or person.")]
Since = Annotated[str | None, typer.Option(metavar="DATE", help="From this day or time, as in 2025-03-31. In UTC.")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Up to and including this day or time.")]


@labels.command()
def export(
    state: State,
    run: Run = None,
    round: Annotated[int | None, typer.Option(metavar="N", help="The labels when this round ended.")] = None,
    entry: Annotated[int | None, typer.Option(metavar="N", help="The labels just after this log entry.")] = None,
    heads: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The labels behind a model.json or audit-heads.jsonl, checked by its hash."),
    ] = None,
    patients: Annotated[bool, typer.Option("--patients", help="Add a column of patient ids.")] = False,
    counts: Annotated[bool, typer.Option("--counts", help="Count the scans by class and source instead.")] = False,
    table: Annotated[
        bool, typer.Option("--table", help="Write the site's own label table, with the labels in new columns.")
    ] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="With --table: a new .csv or .xlsx file.")] = None,
    source: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="With --table: the table, if it has moved.")
    ] = None,
    reading: ReadingFile = None,
) -> None:
    """Print a run's final labels as CSV, with people's decisions on top."""
    if table:
        if heads or patients or counts or round is not None or entry is not None:
            raise InputError(
                "--table gives a run's final labels. Drop --round, --entry, --heads, --patients, --counts."
            )
        count = octfl.export_table(state, out=out, run=run, labels=source, reading=reading)
        log.info("A person or a method has set the label of %s.", counted(count, "scan"))
        return
    if out or source or reading:
        raise InputError("--out, --labels and --reading go with --table. Add it, or drop them.")
    if counts and patients:
        raise InputError("--counts prints no row for each scan, so --patients has no place. Drop one.")
    rows = octfl.export_labels(state, run=run, round=round, entry=entry, heads=heads)
    kind = ["original_label", "label", "source"]
    if counts:
        tally = Counter((row.original_label or "", row.label or "", row.source) for row in rows)
        write_csv(sys.stdout, [[*kind, "scans"], *([*key, number] for key, number in sorted(tally.items()))])
    else:
        columns = ["file", "frame", *kind, *["patient"] * patients]
        write_csv(sys.stdout, [columns, *map(attrgetter(*columns), rows)])


@labels.command("to-grade")
def to_grade(state: State, run: Run = None) -> None:
    """Print as CSV the unlabelled scans whose grading would help most, best first."""
    columns, rows = ["rank", "file", "frame", "scan"], octfl.scans_to_grade(state, run=run)
    write_csv(sys.stdout, [columns, *map(attrgetter(*columns), rows)])
    if not rows:
        log.info("No scan is waiting. A run of concord-fast lists them, at a site that has unlabelled scans.")


@labels.command()
def decide(
    state: State,
    scan: Annotated[str, typer.Argument(metavar="SCAN", help="The scan's id, or its path from the data folder.")],
    decision: Annotated[str, typer.Argument(metavar="DECISION", help="accept, keep, relabel, exclude or undo.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="Who decides.")],
    reason: Reason,
    label: Annotated[str | None, typer.Option(help="The class, for accept and relabel.")] = None,
    run: Run = None,
) -> None:
    """Accept a proposal or overrule a method. The decision outlives runs."""
    now = octfl.decide(state, scan, decision, by=by, reason=reason, label=label, run=run)  # type: ignore[arg-type]
    print(
        printable(f"Logged. The scan's label is now {now}." if now else "Logged. The scan is now left out of training.")
    )


@audit.command()
def verify(
    state: State,
    heads: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A run's audit-heads.jsonl, or a model's model.json.")
    ] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Also rebuild and check each head's labels.")] = False,
) -> None:
    """Check that no entry was altered, removed, inserted or moved."""
    result = octfl.verify_audit(state, heads=heads, labels=labels)
    print(f"The chain of {result.entries} entries is intact. Its last hash is {result.hash}.")
    if not result.heads:
        print("Without --heads, this cannot tell whether the log was cut short or rewritten whole.")
    else:
        print(f"It matches the {counted(result.heads, 'head')} kept elsewhere, up to entry {result.anchored}.")
        if result.entries > result.anchored:
            print("No head vouches for the entries after that one.")
    if labels:
        print("The labels rebuilt for each head match their hash.")
    if result.recoveries:
        print(f"It records {counted(result.recoveries, 'recovery', 'recoveries')} from a write that was cut short.")
    if result.torn_bytes:
        print(f"{result.torn_bytes} bytes of an unfinished write follow, as a crash leaves. The next write logs them.")


def _line(entry: dict[str, Any]) -> str:
    parts = [f"{entry['seq']:>6}", entry["time"][:19] + "Z", f"{entry['action']:<8}", f"by {entry['actor']}"]
    parts += [f"run {entry['run']}"] * (entry["run"] is not None)
    parts += [f"round {entry['round']}"] * (entry["round"] is not None)
    if entry["scan"]:
        parts.append(entry["scan"][:12])
        if entry["file"]:
            parts.append(entry["file"] + f" frame {entry['frame']}" * (entry["frame"] > 1))
        parts.append(f"{entry['old'] or '(none)'} -> {entry['new'] or '(none)'}")
    parts += [f"{name}={float(value):.3g}" for name, value in (entry["scores"] or {}).items()]
    parts += [f"{key}={entry['detail'][key]}" for key in ("policy", "edits", "edit") if key in entry["detail"]]
    if entry["actor_type"] != "method" and entry["reason"]:
        parts.append(f"({entry['reason']})")
    return printable("  ".join(parts))


def _routine(entry: dict[str, Any]) -> bool:
    first_import = entry["action"] == "import" and not entry["old"] and not entry["detail"]
    return first_import or entry["action"] in ("begin", "targets")


@audit.command()
def show(
    state: State,
    scan: OnlyScan = None,
    run: OnlyRun = None,
    actor: OnlyActor = None,
    since: Since = None,
    until: Until = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Show first imports, starts of rounds and soft targets too.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each whole entry as a line of JSON.")] = False,
) -> None:
    """Print the log, with the file behind each scan id."""
    shown = hidden = 0
    for entry in octfl.audit_entries(state, scan=scan, run=run, actor=actor, since=since, until=until):
        if everything or scan or not _routine(entry):
            print(json.dumps(entry) if as_json else _line(entry))
            shown += 1
        else:
            hidden += 1
    if hidden:
        log.info("--all shows %s too.", counted(hidden, "routine entry", "routine entries"))
    elif not shown:
        log.info("No entry matches.")


@audit.command("export")
def export_log(
    state: State,
    format: Annotated[str, typer.Option(metavar="csv|json|fhir", help="The form to write.")] = "csv",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file. [default: standard output]")] = None,
    files: Annotated[bool, typer.Option("--files", help="Add file names, which can identify patients.")] = False,
    scan: OnlyScan = None,
    run: OnlyRun = None,
    actor: OnlyActor = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Write the log as CSV for a spreadsheet, as JSON that can be verified, or as FHIR R4."""
    options: dict[str, Any] = {"format": format, "scan": scan, "run": run, "actor": actor}
    count = octfl.export_audit(state, out=out, files=files, since=since, until=until, **options)
    log.info("Exported %s.", counted(count, "entry", "entries"))


@audit.command()
def revert(
    state: State,
    by: Annotated[str, typer.Option(metavar="NAME", help="Who reverts.")],
    reason: Reason,
    entry: Annotated[int | None, typer.Option(metavar="N", help="The edit with this number in the log.")] = None,
    scan: Annotated[str | None, typer.Option(help="This scan's edit, in --run or else the latest run.")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Given alone, all of this run's edits.")] = None,
) -> None:
    """Undo one of a method's edits, or all of a run's, by new entries."""
    result = octfl.revert_edits(state, by=by, reason=reason, run=run, scan=scan, entry=entry)
    if not result.edits:
        print(printable(f"Run {result.run} has no edit in force, so nothing was logged."))
        return
    print(printable(f"Reverted {counted(result.edits, 'edit')} of run {result.run}."))
    if result.decided:
        print(f"A person's decision still sets the label of {counted(result.decided, 'scan')} among them.")
