"""`octfl job`: exporting, submitting, monitoring and resuming NVFlare jobs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import octfl
from octfl.cli.common import (
    Assignments,
    Config,
    MethodName,
    Rounds,
    collect_settings,
    command_group,
    print_line,
    print_summary,
)

if TYPE_CHECKING:
    from octfl.flare.admin import Submitted

app = command_group("Export, submit, monitor or resume an NVFlare job.")
JobId = Annotated[str, typer.Argument(metavar="JOB_ID", help="The id of any job of the run.")]
AdminKit = Annotated[Path, typer.Option(metavar="ADMIN_KIT", help="An admin's startup kit.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the job ends.")]
Download = Annotated[Path | None, typer.Option(metavar="RUN", help="Wait, then download the results to this folder.")]


def _print_submitted(job: "Submitted", run_folder: Path | None) -> None:
    if job.summary:
        print_summary(job.summary, run_folder)
    else:
        print(job.job_id)


@app.command()
def export(
    out: Annotated[Path, typer.Option(metavar="JOB", help="The new job folder.")],
    method: MethodName = None,
    rounds: Rounds = None,
    config: Config = None,
    assignments: Assignments = None,
) -> None:
    """Write a job folder for NVFlare. It holds only settings: no code and no paths."""
    settings = collect_settings(assignments, rounds=rounds)
    octfl.export_job(out=out, method=method, config=config, **settings)
    print_line(f"The job is in {out}.")


@app.command()
def submit(
    folder: Annotated[str, typer.Argument(metavar="JOB", help="A job folder, or the name of a built-in job.")],
    kit: AdminKit,
    wait: Wait = False,
    out: Download = None,
) -> None:
    """Submit a job to a running federation."""
    _print_submitted(octfl.submit_job(folder, kit=kit, wait=wait, out=out), out)


@app.command()
def status(job_id: JobId, kit: AdminKit) -> None:
    """Show a run's current round, and which sites are connected or missing."""
    from octfl.flare.status import describe_status  # imports pydantic, which would slow down --help

    print(describe_status(octfl.job_status(job_id, kit=kit)))


@app.command()
def resume(job_id: JobId, kit: AdminKit, wait: Wait = False, out: Download = None) -> None:
    """Resume a stopped run from its checkpoint, or attach to one that is still running."""
    _print_submitted(octfl.resume_job(job_id, kit=kit, wait=wait, out=out), out)
