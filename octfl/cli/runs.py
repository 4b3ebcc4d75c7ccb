"""The commands that run a method, or prepare a job that does."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import octfl
from octfl.cli.common import Config, MethodName, Rounds, Sets, group, overrides
from octfl.common.text import printable, table

if TYPE_CHECKING:
    from octfl.flare.admin import Submitted

job = group("Write an NVFlare job, submit it, watch it or resume it.")
JobId = Annotated[str, typer.Argument(metavar="JOB_ID", help="Any job of the run.")]
AdminKit = Annotated[Path, typer.Option(metavar="ADMIN_KIT", help="An admin's kit.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the job ends.")]
Download = Annotated[Path | None, typer.Option(metavar="RUN", help="Wait, and download the run's folder to here.")]


def _show(summary: Mapping[str, Any], out: Path | None) -> None:
    from octfl.reporting.terminal import describe  # it loads pydantic, which --help does without

    print(describe(summary))
    if out:
        print(printable(f"The results are in {out}. Open its report.html in a browser."))


def demo(
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="The run's folder. [default: octfl-demo]")] = None,
) -> None:
    """Watch wrong labels being corrected, on synthetic scans."""
    result = octfl.demo(out=out)
    print("These scans are synthetic phantoms, not patients. Some of the labels that the run changed:\n")
    print(table([("site", "file", "recorded", "changed to", "truth"), *result.examples]), end="\n\n")
    _show(result.summary, result.folder)


def simulate(
    federation: Annotated[Path, typer.Argument(metavar="FED", help="One data folder per site, and optionally test/.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder.")],
    method: MethodName = None,
    rounds: Rounds = None,
    engine: Annotated[str, typer.Option(help="nvflare, or local for one process.")] = "nvflare",
    seed: Annotated[int | None, typer.Option(help="Decides every random draw.")] = None,
    config: Config = None,
    sets: Sets = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in RUN.")] = False,
) -> None:
    """Run a method over a federation on this machine."""
    settings = overrides(sets, rounds=rounds, seed=seed, engine=engine)
    _show(octfl.simulate(federation, out=out, method=method, config=config, resume=resume, **settings), out)


def methods() -> None:
    """List the methods, and what each is for."""
    print(table(list(octfl.list_methods().items())))


@job.command()
def export(
    out: Annotated[Path, typer.Option(metavar="JOB", help="The new job folder.")],
    method: MethodName = None,
    rounds: Rounds = None,
    config: Config = None,
    sets: Sets = None,
) -> None:
    """Write a job folder for NVFlare. It holds settings, and no code or path."""
    octfl.export_job(out=out, method=method, config=config, **overrides(sets, rounds=rounds))
    print(printable(f"The job is in {out}."))


def _report(result: "Submitted", out: Path | None) -> None:
    if result.summary:
        _show(result.summary, out)
    else:
        print(result.job_id)


@job.command()
def submit(
    folder: Annotated[str, typer.Argument(metavar="JOB", help="A job folder, or the name of a shipped job.")],
    kit: AdminKit,
    wait: Wait = False,
    out: Download = None,
) -> None:
    """Submit a job to a running federation."""
    _report(octfl.submit_job(folder, kit=kit, wait=wait, out=out), out)


@job.command()
def status(job_id: JobId, kit: AdminKit) -> None:
    """Show a run's round, and who is connected or missing."""
    from octfl.flare.status import describe_status

    print(describe_status(octfl.job_status(job_id, kit=kit)))


@job.command()
def resume(job_id: JobId, kit: AdminKit, wait: Wait = False, out: Download = None) -> None:
    """Go on with a run that has stopped, or attach to one that has not."""
    _report(octfl.resume_job(job_id, kit=kit, wait=wait, out=out), out)
