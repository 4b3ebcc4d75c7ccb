"""`octfl provision`, `site`, `server`, `poc` and `simulator`: setting up a federation on NVFlare."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import octfl
from octfl.cli.common import StateFolder, command_group, print_line
from octfl.cli.runs import note_simulated_site
from octfl.common.text import counted, table

site_app = command_group("Set up and check a hospital's startup kit, or withdraw a patient.")
server_app = command_group("Set up the server's startup kit.")
simulator_app = command_group("Set up NVFlare's own simulator.")
poc_app = command_group("Run a proof-of-concept federation, with real kits and TLS, on this machine.")
Kit = Annotated[Path, typer.Argument(metavar="KIT", help="The hospital's startup kit.")]
Workspace = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the kits, jobs and sites' state.")]


def provision(
    project: Annotated[Path, typer.Argument(metavar="PROJECT.yml", help="An NVFlare project file of participants.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the kits and the CA's key. Reuse it to add a site.")
    ],
    renew: Annotated[bool, typer.Option("--renew", help="Issue new certificates to everyone.")] = False,
) -> None:
    """Make startup kits for the server, the hospitals and the admins."""
    kits = octfl.provision(project, out=out, renew=renew)
    print(table([("participant", "kit"), *kits.items()]))


@site_app.command()
def init(
    kit: Kit,
    data: Annotated[
        Path | None, typer.Option("--data", metavar="DATA", help="The folder of scans. Without it, site.yaml is kept.")
    ] = None,
) -> None:
    """Give any NVFlare kit octfl's policy, a site.yaml and a systemd unit, and list the changes."""
    site_file = octfl.init_site(kit, data=data)
    print_line(f"The site's settings are in {site_file}. Read them, then run 'octfl site check'.")


@server_app.command("init")
def init_server(kit: Annotated[Path, typer.Argument(metavar="KIT", help="The server's startup kit.")]) -> None:
    """Give any NVFlare kit octfl's policy and a coordinator.yaml, and list the changes."""
    print_line(f"The coordinator's settings are in {octfl.init_server(kit)}.")


@simulator_app.command("init")
def init_simulator(
    federation: Annotated[Path, typer.Argument(metavar="FED", help="One data folder per site.")],
    workspace: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, which each simulation empties.")],
) -> None:
    """Prepare a workspace in which 'nvflare simulator' can run octfl's jobs."""
    sites = octfl.init_simulator(federation, workspace=workspace)
    options = f"-w {shlex.quote(str(workspace))} -c {','.join(sites)} -t {len(sites)}"
    print_line(f"The workspace is ready. Run: nvflare simulator JOB {options}")


@site_app.command()
def check(kit: Kit) -> None:
    """Check that the site is ready for jobs. This is safe while the site is running."""
    findings = octfl.check_site(kit)
    print(table([(finding.status, finding.topic, finding.text) for finding in findings]))
    if any(finding.status == "FAIL" for finding in findings):
        raise typer.Exit(1)


@site_app.command()
def withdraw(
    state: StateFolder,
    patient: Annotated[str, typer.Option(metavar="ID", help="The patient's id, or the path of a file that has none.")],
    by: Annotated[str, typer.Option(metavar="NAME", help="The person who records the withdrawal.")],
    unseen: Annotated[bool, typer.Option("--unseen", help="Accept a patient id that no run has seen.")] = False,
    any_case: Annotated[
        bool | None,
        typer.Option("--any-case/--exact-case", help="Whether an id that differs only in letter case is this patient."),
    ] = None,
) -> None:
    """Keep a patient out of every later run, and erase their cached scans."""
    withdrawal = octfl.withdraw_patient(state, patient=patient, by=by, unseen=unseen, any_case=any_case)
    scans = counted(withdrawal.scans, "scan")
    print(f"No later run will use this patient. Erased the cache and index rows of {scans}.")
    if withdrawal.runs:
        rows = [(run.run, run.method, run.time[:10]) for run in withdrawal.runs]
        print("These runs used the scans. Their models, and any trained on from those, have not forgotten them:")
        print(table([("run", "method", "opened"), *rows]))
        print(
            "Subtracting a new run's sums from an earlier run's can reveal this patient's features, unless both runs "
            "are differentially private."
        )
        print("Before the next run, read the manual's guide to withdrawing a patient.")
    if withdrawal.mirrored_files:
        print(
            f"Erased {counted(withdrawal.mirrored_files, 'file')} from the mirror of the PACS. No fetch restores them."
        )
    else:
        print("The files in the data folder are unchanged.")
    note_simulated_site(state)


@poc_app.command()
def up(
    federation: Annotated[Path, typer.Argument(metavar="FED", help="One data folder per site.")], workspace: Workspace
) -> None:
    """Provision and start a server and the sites, on loopback."""
    admin_kit = octfl.poc_up(federation, workspace=workspace)
    print_line(f"The federation is up. Submit jobs with --kit {admin_kit}")


@poc_app.command()
def down(workspace: Workspace) -> None:
    """Abort the federation's jobs and stop its processes. Results are kept."""
    octfl.poc_down(workspace=workspace)
    print("The federation is down.")
