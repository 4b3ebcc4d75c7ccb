"""`octfl demo`, `octfl check`, `octfl simulate` and `octfl methods`: running a method on this machine."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import (
    Assignments,
    Config,
    DataFolder,
    LabelTable,
    MethodName,
    ReadingFile,
    Rounds,
    collect_settings,
    print_line,
    print_summary,
)
from octfl.common.progress import log
from octfl.common.text import table

_SUSPECTS_SHOWN = 5


def demo(
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="The run folder. [default: octfl-demo]")] = None,
) -> None:
    """Find and correct wrong labels in a federation of synthetic scans."""
    result = octfl.demo(out=out)
    print("These scans are synthetic phantoms, not patients. Some of the labels that the run changed:\n")
    print(table([("site", "file", "recorded", "changed to", "truth"), *result.examples]), end="\n\n")
    print_summary(result.summary, result.folder)


def check(
    data: DataFolder,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder. Reuse it to check the same data again.")],
    labels: LabelTable = None,
    reading: ReadingFile = None,
    assignments: Assignments = None,
) -> None:
    """Rank one hospital's labels by doubt, for review. It needs no federation, and changes no label."""
    summary = octfl.check_labels(data, out=out, labels=labels, reading=reading, **collect_settings(assignments))
    (site,) = summary["sites"]
    state = out / "sites" / site
    first = octfl.list_suspects(state)[:_SUSPECTS_SHOWN]
    if first:
        rows = [(row.file, row.frame, row.label, row.likely_label, f"{row.doubt:.2f}") for row in first]
        print(table([("most doubtful", "frame", "label", "might be", "doubt"), *rows]), end="\n\n")
    print_summary(summary, out)
    print("\nThe check itself changes no label. Next:")
    quoted = shlex.quote(str(state))
    print_line(f"  octfl review {quoted}  # decide on the listed scans; it opens blind, and B shows the labels")
    print_line(f"  octfl labels suspects {quoted}  # every label as CSV, most doubtful first")
    print_line(f"  octfl labels export {quoted}  # the labels, with your decisions")


def simulate(
    federation: Annotated[
        Path, typer.Argument(metavar="FED", help="A federation folder: one data folder per site, and optionally test/.")
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder.")],
    method: MethodName = None,
    rounds: Rounds = None,
    engine: Annotated[str, typer.Option(help="nvflare (NVFlare's simulator) or local (one process).")] = "nvflare",
    seed: Annotated[int | None, typer.Option(help="The random seed.")] = None,
    config: Config = None,
    assignments: Assignments = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in RUN from its checkpoint.")] = False,
    sites_from: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Begin with this run's logs, decisions and withdrawals.")
    ] = None,
) -> None:
    """Run a method on a simulated federation on this machine."""
    settings = collect_settings(assignments, rounds=rounds, seed=seed, engine=engine)
    summary = octfl.simulate(
        federation, out=out, method=method, config=config, resume=resume, sites_from=sites_from, **settings
    )
    print_summary(summary, out)


def note_simulated_site(state: Path) -> None:
    """If `state` is a simulated site's, say how a later simulation takes in what was just logged there."""
    run = state.absolute().parent.parent
    if (run / "config.yaml").exists() and len(list(run.glob("sites/*/"))) > 1:
        log.info("A new simulation knows of this only if it is given --sites-from %s", shlex.quote(str(run)))


def methods() -> None:
    """List the methods, and what each is for."""
    print(table(list(octfl.list_methods().items())))
