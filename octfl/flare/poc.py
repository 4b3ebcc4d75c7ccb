"""`octfl poc`: real kits, mutual TLS and separate processes, all on this machine's loopback."""

import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.api_spec import JobNotFound, JobNotRunning
from nvflare.lighter.ctx import ProvisionContext
from nvflare.lighter.entity import Project

from octfl.common.errors import InputError, OctflError, RunError
from octfl.common.progress import log
from octfl.data.cache.store import user_cache
from octfl.federation.client.inventory import listing_classes
from octfl.federation.config import CoordinatorConfig
from octfl.federation.layout import require_nvflare_names, sharing_one_machine, site_folders, test_folder
from octfl.flare.hardening import HardenedKits
from octfl.flare.names import COORDINATOR_FILE, SITE_FILE
from octfl.flare.processes import marked_environment, marked_processes, require_safe_paths, stop_marked
from octfl.flare.provisioning import builders_with, provision_project
from octfl.flare.session import admin_session, connected_sites
from octfl.flare.status import has_ended
from octfl.storage.files import read_mapping, require_new, require_outside, write_json
from octfl.storage.versions import Version

SERVER = "localhost"
ADMIN = "admin@example.org"
_WORKSPACE_FILE = "poc.json"
_START_SECONDS = 120
_ABORT_SECONDS = 30
_LOGIN_SECONDS = 5


def free_port() -> int:
    """A loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def loopback_project(sites: Iterable[str], *, admin: str = ADMIN, port: int | None = None) -> dict[str, Any]:
    """The contents of a project file whose server listens only on this machine."""
    participants = [
        {"name": SERVER, "type": "server", "org": "poc", "fed_learn_port": port or free_port()},
        {"name": admin, "type": "admin", "org": "poc", "role": "project_admin"},
        *({"name": site, "type": "client", "org": "poc"} for site in sites),
    ]
    return {"api_version": 3, "name": "poc", "participants": participants}


class LocalSites(HardenedKits):
    """The step of NVFlare's provisioning that hardens each kit, and points it at its part of a federation folder."""

    def __init__(self, federation: str) -> None:
        self._federation = Path(federation)

    def build(self, project: Project, ctx: ProvisionContext) -> None:
        super().build(project, ctx)
        coordinator = CoordinatorConfig(test=test_folder(self._federation), cache=user_cache())
        coordinator = coordinator.model_copy(update={"runs": Path("../runs")})  # the kits have yet to be moved
        coordinator.write(Path(ctx.get_local_dir(project.get_server()), COORDINATOR_FILE))
        available = site_folders(self._federation)
        folders = {client.name: available[client.name] for client in project.get_clients()}
        sites = sharing_one_machine(folders, Path(ctx.get_wip_dir()), user_cache(), None)
        for client in project.get_clients():
            paths = {"state": Path("../state"), "turns": Path("../../turns")}
            site = listing_classes(sites[client.name]).model_copy(update=paths)
            site.write(Path(ctx.get_local_dir(client), SITE_FILE))


def with_local_sites(project: dict[str, Any], federation: Path) -> dict[str, Any]:
    """A project file's contents, with `LocalSites` among its builders."""
    available = site_folders(federation)
    for member in project.get("participants", []):
        if member.get("type") == "client" and member.get("name") not in available:
            raise InputError(f"{federation} has no folder for the project's site {member.get('name')}. Add one.")
    builder = {"path": f"{__name__}.{LocalSites.__name__}", "args": {"federation": str(federation)}}
    return project | {"builders": builders_with(builder, project.get("builders"))}


def _provision(root: Path, federation: Path, folders: dict[str, Path], port: int) -> None:
    """Make the kits that are missing. Files that a user may have edited stay as they are."""
    is_new = not (root / "server").exists()
    kits = provision_project(loopback_project(folders, port=port), root / "kits")
    if is_new:
        coordinator = CoordinatorConfig(runs=root / "server" / "runs", test=test_folder(federation), cache=user_cache())
        coordinator.write(kits[SERVER] / "local" / COORDINATOR_FILE)
        (root / "admin").symlink_to(Path("kits", ADMIN))
        (root / "server").symlink_to(Path("kits", SERVER))
    for name, site in sharing_one_machine(folders, root / "sites", user_cache(), None).items():
        site.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        site_file = kits[name] / "local" / SITE_FILE
        if not site_file.exists():
            listing_classes(site).model_copy(update={"turns": root / "turns"}).write(site_file)


def _process_mark(root: Path) -> str:
    return str(read_mapping(root / _WORKSPACE_FILE, Version.POC_WORKSPACE)["mark"])


def start_participant(root: Path, name: str) -> subprocess.Popen[bytes]:
    """Start one kit of the workspace `root`. Its output goes to `console.log` in the kit."""
    kit = root / "kits" / name
    with (kit / "console.log").open("ab") as output:
        return subprocess.Popen(
            ["bash", str(kit / "startup" / "sub_start.sh"), "--once"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=kit,
            env=marked_environment(_process_mark(root), Path(sys.executable)),
            start_new_session=True,
        )


def _wait_for_sites(root: Path, processes: Mapping[str, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    waiting = sorted(processes.keys() - {SERVER})
    while waiting:
        for name, process in processes.items():
            if process.poll() is not None:
                raise RunError(f"{name} stopped while starting. See {root / 'kits' / name / 'console.log'}.")
        if time.monotonic() > deadline:
            raise RunError(
                f"{', '.join(waiting)} did not connect in time. See console.log in {root / 'kits' / waiting[0]}."
            )
        time.sleep(1)
        with suppress(RunError), admin_session(root / "admin", timeout=_LOGIN_SECONDS) as session:
            waiting = sorted(set(waiting) - set(connected_sites(session)))


def poc_up(federation: str | PathLike[str], *, workspace: str | PathLike[str]) -> Path:
    """Start a server and one site for each data folder, and return the admin's kit once all are connected.

    Args:
        federation: One data folder per site, and optionally `test/`.
        workspace: A new folder, or the one of an earlier `poc_up` of this federation, whose runs are kept.
    """
    source = Path(federation)
    root = Path(workspace).absolute()
    folders = site_folders(source)
    require_nvflare_names(folders)
    require_outside(root, source)
    require_safe_paths(root)
    if (root / _WORKSPACE_FILE).exists():
        record = read_mapping(root / _WORKSPACE_FILE, Version.POC_WORKSPACE)
        if marked_processes(record["mark"]):
            raise InputError(f"The federation in {workspace} is up already. Run 'octfl poc down' first.")
        if record["federation"] != str(source.resolve()):
            raise InputError(f"{workspace} belongs to {record['federation']}. Choose another --workspace.")
    else:
        require_new(Path(workspace), "Choose another --workspace")
        record = {"federation": str(source.resolve()), "port": free_port(), "mark": secrets.token_hex(16)}
        write_json(root / _WORKSPACE_FILE, record, Version.POC_WORKSPACE)
    try:
        _provision(root, source, folders, record["port"])
        log.info("Starting a server and %d sites", len(folders))
        processes = {name: start_participant(root, name) for name in (SERVER, *folders)}
        _wait_for_sites(root, processes)
    except BaseException:
        stop_marked(record["mark"], grace=0)
        raise
    return Path(workspace) / "admin"


def _abort_jobs(root: Path) -> None:
    """Abort every job and wait for it, so that each stores its results and none starts at the next `poc_up`."""
    with admin_session(root / "admin", timeout=_LOGIN_SECONDS) as session:
        deadline = time.monotonic() + _ABORT_SECONDS
        aborted: set[str] = set()
        while time.monotonic() < deadline:
            running = {job.job_id for job in session.get_system_info().job_info}
            queued = {meta["job_id"] for meta in session.list_jobs() if meta["status"] in ("SUBMITTED", "DISPATCHED")}
            for job_id in (running | queued) - aborted:
                aborted.add(job_id)
                with suppress(JobNotFound, JobNotRunning):
                    session.abort_job(job_id)
            if not running and all(has_ended(session.get_job_meta(job_id)) for job_id in aborted):
                return
            time.sleep(1)


def poc_down(*, workspace: str | PathLike[str]) -> None:
    """Abort the federation's jobs and stop all its processes. Its runs, job store and sites' state stay."""
    root = Path(workspace).absolute()
    if not (root / _WORKSPACE_FILE).exists():
        raise InputError(f"{workspace} is not a POC workspace. Give the --workspace of 'octfl poc up'.")
    mark = _process_mark(root)
    try:
        if marked_processes(mark):
            with suppress(OctflError):  # a server that has died has no job to abort
                _abort_jobs(root)
    finally:
        stop_marked(mark, grace=3)
