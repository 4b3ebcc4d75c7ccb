"""The commands that set up a real federation, or a trial of one."""

from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import group
from octfl.common.text import counted, printable, table

site = group("Set up and check a hospital's kit, or withdraw a patient.")
poc = group("Run a whole secure federation on this machine.")
Kit = Annotated[Path, typer.Argument(metavar="KIT", help="The hospital's kit.")]
Workspace = Annotated[Path, typer.Option(metavar="DIR", help="Holds the kits, the jobs and the sites' state.")]


def provision(
    project: Annotated[Path, typer.Argument(metavar="PROJECT.yml", help="The participants.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds the kits and the authority's key. Reuse it to add a site.")
    ],
    renew: Annotated[bool, typer.Option("--renew", help="Issue new certificates to everyone.")] = False,
) -> None:
    """Make kits for the server, the hospitals and the admins."""
    print(table([("participant", "kit"), *octfl.provision(project, out=out, renew=renew).items()]))


@site.command()
def init(kit: Kit, data: Annotated[Path, typer.Option("--data", metavar="DATA", help="The folder of scans.")]) -> None:
    """Write the kit's site.yaml, and a service unit."""
    print(printable(f"Wrote {octfl.init_site(kit, data=data)}. Read it, then run 'octfl site check'."))


@site.command()
def check(kit: Kit) -> None:
    """Test whether the site is ready for jobs. Safe while it runs."""
    findings = octfl.check_site(kit)
    print(table([(finding.status, finding.topic, finding.text) for finding in findings]))
    if any(finding.status == "FAIL" for finding in findings):
        raise typer.Exit(1)


@site.command()
def withdraw(
    state: Annotated[Path, typer.Argument(metavar="STATE", help="A site's state folder.")],
    patient: Annotated[str, typer.Option(metavar="ID", help="Their id; for a file without one, its path.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="Who records the withdrawal.")],
    unseen: Annotated[bool, typer.Option("--unseen", help="Accept an id that no run has met.")] = False,
) -> None:
    """Keep a patient out of every later run, and erase their cached scans."""
    done = octfl.withdraw_patient(state, patient=patient, by=by, unseen=unseen)
    print(f"No later run will use this patient. Erased the cache and index rows of {counted(done.scans, 'scan')}.")
    if done.runs:
        print("These runs had the scans. Their models, and any trained on from those, have not forgotten them:")
        print(table([("run", "method", "opened"), *((run.run, run.method, run.time[:10]) for run in done.runs)]))
        print("Unless both are private, a new run's sums less an earlier one's can show this patient's features.")
        print("Before the next run, see docs/withdrawal.md.")
    print("The files in the data folder are as they were.")


@poc.command()
def up(
    federation: Annotated[Path, typer.Argument(metavar="FED", help="One data folder per site.")], workspace: Workspace
) -> None:
    """Provision and start a server and the sites, on loopback."""
    print(printable(f"The federation is up. Submit jobs with --kit {octfl.poc_up(federation, workspace=workspace)}"))


@poc.command()
def down(workspace: Workspace) -> None:
    """Abort its jobs and stop its processes. Results stay."""
    octfl.poc_down(workspace=workspace)
    print("The federation is down.")
