"""`octfl audit`: verifying, reading and exporting a site's audit log, and reverting edits."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import Reason, StateFolder, command_group, print_line
from octfl.common.progress import log
from octfl.common.text import counted

app = command_group("Verify, read or export a site's audit log, or revert edits.")
ScanFilter = Annotated[str | None, typer.Option(help="Only entries for this scan: its id, or its path in the data.")]
RunFilter = Annotated[str | None, typer.Option(metavar="ID", help="Only entries of this run.")]
ActorFilter = Annotated[str | None, typer.Option(help="Only entries by this method or person.")]
Since = Annotated[str | None, typer.Option(metavar="DATE", help="From this UTC date or time, such as 2025-03-31.")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Up to and including this UTC date or time.")]


@app.command()
def verify(
    state: StateFolder,
    heads: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare with the hashes in a run's audit-heads.jsonl or a model.json."),
    ] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Also rebuild and check the labels at each head.")] = False,
) -> None:
    """Check that no entry of the audit log was altered, removed, inserted or moved."""
    result = octfl.verify_audit(state, heads=heads, labels=labels)
    print(f"The chain of {result.entries} entries is intact. Its last hash is {result.hash}.")
    if not result.heads:
        print("Without --heads, this cannot tell whether the log was cut short or rewritten whole.")
    else:
        print(f"It matches the {counted(result.heads, 'head')} kept elsewhere, up to entry {result.anchored}.")
        if result.entries > result.anchored:
            print("No head covers the entries after that one.")
    if labels:
        print("The labels rebuilt for each head match their hash.")
    if result.recoveries:
        print(f"It records {counted(result.recoveries, 'recovery', 'recoveries')} from an interrupted write.")
    if result.torn_bytes:
        print(f"It ends with {result.torn_bytes} bytes of an unfinished write. The next write will log a recovery.")


def _format_entry(entry: dict[str, Any]) -> str:
    parts = [f"{entry['seq']:>6}", entry["time"][:19] + "Z", f"{entry['action']:<8}", f"by {entry['actor']}"]
    parts += [f"{key} {entry[key]}" for key in ("run", "round") if entry[key] is not None]
    if entry["scan"]:
        parts.append(entry["scan"][:12])
        if entry["file"]:
            frame = f" frame {entry['frame']}" if entry["frame"] > 1 else ""
            parts.append(entry["file"] + frame)
        parts.append(f"{entry['old'] or '(none)'} -> {entry['new'] or '(none)'}")
    scores = entry["scores"] or {}
    parts += [f"{name}={float(value):.3g}" for name, value in scores.items()]
    parts += [f"{key}={entry['detail'][key]}" for key in ("policy", "edits", "edit") if key in entry["detail"]]
    if entry["actor_type"] != "method" and entry["reason"]:
        parts.append(f"({entry['reason']})")
    return "  ".join(parts)


def _is_routine(entry: dict[str, Any]) -> bool:
    is_first_import = entry["action"] == "import" and not entry["old"] and not entry["detail"]
    return is_first_import or entry["action"] in ("begin", "targets")


@app.command()
def show(
    state: StateFolder,
    scan: ScanFilter = None,
    run: RunFilter = None,
    actor: ActorFilter = None,
    since: Since = None,
    until: Until = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="Include routine entries: first imports, starts of rounds and soft targets.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each entry in full, as one line of JSON.")] = False,
) -> None:
    """Print the audit log, with the file name of each scan."""
    shown = 0
    hidden = 0
    for entry in octfl.audit_entries(state, scan=scan, run=run, actor=actor, since=since, until=until):
        if _is_routine(entry) and not (show_all or scan):
            hidden += 1
            continue
        shown += 1
        if as_json:
            print(json.dumps(entry))
        else:
            print_line(_format_entry(entry))
    if hidden:
        log.info("--all shows %s too.", counted(hidden, "routine entry", "routine entries"))
    elif not shown:
        log.info("No entry matches.")


@app.command()
def export(
    state: StateFolder,
    format: Annotated[str, typer.Option(metavar="csv|json|fhir", help="The output format.")] = "csv",
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file. [default: standard output]")] = None,
    files: Annotated[bool, typer.Option("--files", help="Add file names, which can identify patients.")] = False,
    scan: ScanFilter = None,
    run: RunFilter = None,
    actor: ActorFilter = None,
    since: Since = None,
    until: Until = None,
) -> None:
    """Export the audit log as CSV for a spreadsheet, as verifiable JSON, or as FHIR R4."""
    count = octfl.export_audit(
        state,
        format=format,  # type: ignore[arg-type]
        out=out,
        files=files,
        scan=scan,
        run=run,
        actor=actor,
        since=since,
        until=until,
    )
    log.info("Exported %s.", counted(count, "entry", "entries"))


@app.command()
def revert(
    state: StateFolder,
    by: Annotated[str, typer.Option(metavar="NAME", help="The person who reverts the edits.")],
    reason: Reason,
    entry: Annotated[int | None, typer.Option(metavar="N", help="Revert the edit in audit log entry N.")] = None,
    scan: Annotated[str | None, typer.Option(help="Revert this scan's edit, in --run or else the latest run.")] = None,
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Without --scan, revert all of this run's edits.")
    ] = None,
) -> None:
    """Undo one label edit, or all edits of a run, by appending to the audit log."""
    result = octfl.revert_edits(state, by=by, reason=reason, run=run, scan=scan, entry=entry)
    if not result.edits:
        print_line(f"Run {result.run} has no edit in force, so nothing was logged.")
        return
    print_line(f"Reverted {counted(result.edits, 'edit')} of run {result.run}.")
    if result.decided:
        print(f"A person's decision still sets the label of {counted(result.decided, 'scan')} among them.")
