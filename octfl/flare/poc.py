"""`octfl poc`: real kits, mutual TLS and separate processes, all on this machine's loopback."""

import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

from nvflare.fuel.flare_api.api_spec import JobNotFound, JobNotRunning

from octfl.common.errors import InputError, OctflError, RunError
from octfl.common.progress import log
from octfl.data.cache.store import user_cache
from octfl.federation.client.inventory import listing_classes
from octfl.federation.config import CoordinatorConfig
from octfl.federation.layout import require_nvflare_names, sharing_one_machine, site_folders, test_folder
from octfl.flare.admin import FINISHED
from octfl.flare.names import COORDINATOR_FILE, SITE_FILE
from octfl.flare.processes import marked_environment, marked_processes, require_plain, stop_marked
from octfl.flare.provisioning import provision_project
from octfl.flare.session import admin_session, connected_sites
from octfl.storage.files import read_mapping, require_new, require_outside, write_json
from octfl.storage.versions import Version

SERVER, ADMIN = "localhost", "admin@example.org"
_RECORD = "poc.json"
_START_SECONDS, _ABORT_SECONDS = 120, 30


def free_port() -> int:
    """A loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _provision(root: Path, federation: Path, folders: dict[str, Path], port: int) -> None:
    """Make the kits that are missing. Files that a user may have edited stay as they are."""
    participants = [
        {"name": SERVER, "type": "server", "org": "poc", "fed_learn_port": port},
        {"name": ADMIN, "type": "admin", "org": "poc", "role": "project_admin"},
        *({"name": site, "type": "client", "org": "poc"} for site in folders),
    ]
    first = not (root / "server").exists()
    kits = provision_project({"name": "poc", "participants": participants}, root / "kits")
    if first:
        coordinator = CoordinatorConfig(runs=root / "server" / "runs", test=test_folder(federation), cache=user_cache())
        coordinator.write(kits[SERVER] / "local" / COORDINATOR_FILE)
        (root / "admin").symlink_to(Path("kits", ADMIN))
        (root / "server").symlink_to(Path("kits", SERVER))
    for name, site in sharing_one_machine(folders, root / "sites", user_cache(), None).items():
        site.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (path := kits[name] / "local" / SITE_FILE).exists():
            listing_classes(site).model_copy(update={"turns": root / "turns"}).write(path)


def _mark(root: Path) -> str:
    return str(read_mapping(root / _RECORD, Version.POC_WORKSPACE)["mark"])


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
            env=marked_environment(_mark(root), Path(sys.executable)),
            start_new_session=True,
        )


def _await_sites(root: Path, processes: Mapping[str, subprocess.Popen[bytes]]) -> None:
    give_up, waiting = time.monotonic() + _START_SECONDS, sorted(processes.keys() - {SERVER})
    while waiting:
        if ended := [name for name, process in processes.items() if process.poll() is not None]:
            raise RunError(f"{ended[0]} stopped as it started. See {root / 'kits' / ended[0] / 'console.log'}.")
        if time.monotonic() > give_up:
            raise RunError(
                f"{', '.join(waiting)} did not connect in time. See console.log in {root / 'kits' / waiting[0]}."
            )
        time.sleep(1)
        with suppress(RunError), admin_session(root / "admin", timeout=5) as session:
            waiting = sorted(set(waiting) - set(connected_sites(session)))


def poc_up(federation: str | PathLike[str], *, workspace: str | PathLike[str]) -> Path:
    """Start a server and one site for each data folder, and return the admin's kit once all are connected.

    Args:
        federation: One data folder per site, and optionally `test/`.
        workspace: A new folder, or the one of an earlier `poc_up` of this federation, whose runs are kept.
    """
    source, root = Path(federation), Path(workspace).absolute()
    folders = site_folders(source)
    require_nvflare_names(folders)
    require_outside(root, source)
    require_plain(root)
    if (root / _RECORD).exists():
        record = read_mapping(root / _RECORD, Version.POC_WORKSPACE)
        if marked_processes(record["mark"]):
            raise InputError(f"The federation in {workspace} is up already. Run 'octfl poc down' first.")
        if record["federation"] != str(source.resolve()):
            raise InputError(f"{workspace} belongs to {record['federation']}. Choose another --workspace.")
    else:
        require_new(Path(workspace), "Choose another --workspace")
        record = {"federation": str(source.resolve()), "port": free_port(), "mark": secrets.token_hex(16)}
        write_json(root / _RECORD, record, Version.POC_WORKSPACE)
    try:
        _provision(root, source, folders, record["port"])
        log.info("Starting a server and %d sites", len(folders))
        _await_sites(root, {name: start_participant(root, name) for name in (SERVER, *folders)})
    except BaseException:
        stop_marked(record["mark"], grace=0)
        raise
    return Path(workspace) / "admin"


def _abort_jobs(root: Path) -> None:
    """Abort the jobs first, so that each stores what it has and none starts at the next `poc_up`."""
    with admin_session(root / "admin", timeout=5) as session:
        give_up = time.monotonic() + _ABORT_SECONDS
        aborted: set[str] = set()
        while time.monotonic() < give_up:
            running = {job.job_id for job in session.get_system_info().job_info}
            jobs = {j["job_id"] for j in session.list_jobs() if j["status"] in ("SUBMITTED", "DISPATCHED")} | running
            for job in jobs - aborted:
                with suppress(JobNotFound, JobNotRunning):
                    session.abort_job(job)
            aborted |= jobs
            if all(session.get_job_meta(job)["status"].startswith(FINISHED) for job in aborted) and not running:
                return
            time.sleep(1)


def poc_down(*, workspace: str | PathLike[str]) -> None:
    """Abort the federation's jobs and stop all its processes. Its runs, job store and sites' state stay."""
    root = Path(workspace).absolute()
    if not (root / _RECORD).exists():
        raise InputError(f"{workspace} is not a POC workspace. Give the --workspace of 'octfl poc up'.")
    try:
        if marked_processes(_mark(root)):
            with suppress(OctflError):  # a server that has died has no job to abort
                _abort_jobs(root)
    finally:
        stop_marked(_mark(root), grace=3)
