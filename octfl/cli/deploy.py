"""The commands that set up a real federation, or a trial of one."""

from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import group
from octfl.text import printable, table

site = group("Set up and check a hospital's kit.")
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
