"""`octfl demo`, `octfl simulate` and `octfl methods`: running a method on this machine."""

from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import Assignments, Config, MethodName, Rounds, collect_settings, print_summary
from octfl.common.text import table


def demo(
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="The run folder. [default: octfl-demo]")] = None,
) -> None:
    """Find and correct wrong labels in a federation of synthetic scans."""
    result = octfl.demo(out=out)
    print("These scans are synthetic phantoms, not patients. Some of the labels that the run changed:\n")
    print(table([("site", "file", "recorded", "changed to", "truth"), *result.examples]), end="\n\n")
    print_summary(result.summary, result.folder)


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
) -> None:
    """Run a method on a simulated federation on this machine."""
    settings = collect_settings(assignments, rounds=rounds, seed=seed, engine=engine)
    summary = octfl.simulate(federation, out=out, method=method, config=config, resume=resume, **settings)
    print_summary(summary, out)


def methods() -> None:
    """List the methods, and what each is for."""
    print(table(list(octfl.list_methods().items())))
