"""`octfl labels` and `octfl audit`: a site's labels and their history."""

import json
import sys
from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any

import typer

import octfl
from octfl.cli.common import group
from octfl.files import write_csv
from octfl.text import printable

labels = group("Export a site's labels, or decide on one.")
audit = group("Verify or read a site's audit log.")
State = Annotated[Path, typer.Argument(metavar="STATE", help="A site's state folder.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="The run. [default: the latest]")]


@labels.command()
def export(state: State, run: Run = None) -> None:
    """Print a run's final labels as CSV, with people's decisions on top."""
    rows = octfl.export_labels(state, run=run)
    write_csv(sys.stdout, [("file", "frame", "original_label", "label", "source"), *map(astuple, rows)])


@labels.command()
def decide(
    state: State,
    scan: Annotated[str, typer.Argument(metavar="SCAN", help="The scan's id, or its path from the data folder.")],
    decision: Annotated[str, typer.Argument(metavar="DECISION", help="accept, keep, relabel, exclude or undo.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="Who decides.")],
    reason: Annotated[str, typer.Option(help="Why. It goes into the log, so name no patient.")],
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
    state: State, heads: Annotated[Path | None, typer.Option(metavar="FILE", help="A run's audit-heads.jsonl.")] = None
) -> None:
    """Check that no entry was altered, removed, inserted or moved."""
    result = octfl.verify_audit(state, heads=heads)
    print(f"The chain of {result.entries} entries is intact. Its last hash is {result.hash}.")
    if result.heads:
        print(f"It matches all {result.heads} heads that the coordinator kept, up to entry {result.anchored}.")
    else:
        print("Without --heads, this cannot tell whether the log was cut short or rewritten whole.")
    if result.torn_bytes:
        print(f"{result.torn_bytes} bytes of an unfinished write follow, as a crash leaves. The next write logs them.")


def _line(entry: dict[str, Any]) -> str:
    parts = [f"{entry['seq']:>6}", entry["time"][:19] + "Z", f"{entry['action']:<8}", f"by {entry['actor']}"]
    if entry["scan"]:
        parts += [f"round {entry['round']}"] * (entry["round"] is not None)
        parts += [entry["scan"][:12], entry["file"] + f" frame {entry['frame']}" * (entry["frame"] > 1)]
        parts += [f"{entry['old'] or '(none)'} -> {entry['new'] or '(none)'}"]
        parts += [f"{name}={float(value):.2f}" for name, value in (entry["scores"] or {}).items()]
    elif entry["run"]:
        parts += [
            f"run {entry['run']}",
            *(f"{k}={entry['detail'][k]}" for k in ("policy", "edits") if k in entry["detail"]),
        ]
    if entry["actor_type"] != "method" and entry["reason"]:
        parts.append(f"({entry['reason']})")
    return printable("  ".join(parts))


@audit.command()
def show(
    state: State,
    scan: Annotated[str | None, typer.Option(help="Only this scan: its id, or its path from the data folder.")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Only this run.")] = None,
    actor: Annotated[str | None, typer.Option(help="Only this method or person.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Show each scan's first import too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each whole entry as a line of JSON.")] = False,
) -> None:
    """Print the log, with the file behind each scan id."""
    for entry in octfl.audit_entries(state, scan=scan, run=run, actor=actor):
        if everything or scan or entry["action"] != "import" or entry["old"] or entry["detail"]:
            print(json.dumps(entry) if as_json else _line(entry))
