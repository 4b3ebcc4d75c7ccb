"""Submitting a job and fetching its results, as an admin would in NVFlare's console."""

import io
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from octfl.errors import InputError, RunError
from octfl.files import require_new, shipped
from octfl.flare.kits import startup_config
from octfl.flare.names import PROGRESS_GROUP, RESULT_FOLDER
from octfl.flare.outcome import raise_failure, relay
from octfl.progress import log

FINISHED = "FINISHED"
_REFUSALS = (api_spec.InvalidJobDefinition, api_spec.AuthorizationError, api_spec.AuthenticationError)
_LOSSES = (ConnectionError, api_spec.InternalError, api_spec.SessionClosed, api_spec.NoReply, api_spec.CommandError)


@dataclass(frozen=True)
class Submitted:
    """A job's id, and the run's summary if `submit_job` waited for it."""

    job_id: str
    summary: dict[str, Any] | None = None


@contextmanager
def admin_session(kit: Path, timeout: float = 20) -> Iterator[Session]:
    """Log in to the server with an admin's kit."""
    admin = startup_config(kit, "admin")["admin"]
    server = f"{admin['host']}:{admin['port']}"
    quiet = logging.NullHandler()  # else Python prints NVFlare's log, tracebacks included, for want of a handler
    logging.getLogger("nvflare").addHandler(quiet)
    try:
        with redirect_stdout(io.StringIO()):  # NVFlare greets on standard output, which is for results
            session = new_secure_session(admin["username"], str(kit.absolute()), timeout=timeout)
        try:
            yield session
        finally:
            with suppress(*_LOSSES):
                session.close()
    except _REFUSALS as error:
        raise InputError(
            f"The server {server} refused: {error}. Check the job, and the admin's role and kit."
        ) from error
    except _LOSSES as error:
        raise RunError(
            f"The server {server} does not answer ({error}). Check that it runs and can be reached."
        ) from error
    finally:
        logging.getLogger("nvflare").removeHandler(quiet)


def connected_sites(session: Session) -> list[str]:
    """The sites that the server has heard from."""
    return sorted(client.name for client in session.get_connected_client_list())


def _follow(session: Session, job: str) -> dict[str, Any]:
    """Relay the job's progress until it ends, and return its final metadata."""
    seen: set[str] = set()
    while not (meta := session.get_job_meta(job))["status"].startswith(FINISHED):
        lines = [
            f"Waiting to start: {why}" for why in meta.get("schedule_history", []) if meta["status"] == "SUBMITTED"
        ]
        if meta["status"] == "RUNNING":
            # A job that is busy or ending may not answer in time. A lost server fails the next `get_job_meta`.
            with suppress(api_spec.JobNotRunning, api_spec.JobNotFound, *_LOSSES):
                stats = session.show_stats(job, "server") or {}
                lines = (stats.get("server") or {}).get(PROGRESS_GROUP, {}).get("progress", [])
        relay(line for line in lines if line not in seen)
        seen.update(lines)
        time.sleep(1)
    return meta


def _collect(session: Session, job: str, meta: dict[str, Any], out: Path | None) -> dict[str, Any]:
    resume = f"To go on from its last finished round, submit it again with 'resume_from: {job}'."
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "none")
        with suppress(api_spec.InternalError):  # a job that never started has nothing to download
            result = Path(session.download_job_result(job, scratch), "workspace", RESULT_FOLDER)
        if out and result.is_dir():
            shutil.copytree(result, out, dirs_exist_ok=True)
        raise_failure(result, resume)
        if not (result / "summary.json").exists():
            details = [*meta.get("job_deploy_detail", []), *meta.get("schedule_history", [])[-1:]]
            why = "; ".join(d for d in details if not d.endswith((": OK", "scheduled")))
            raise RunError(f"Job {job} ended as {meta['status']}. {why + '.' if why else resume}")
        return json.loads((result / "summary.json").read_bytes())


def submit_job(
    job: str | PathLike[str], *, kit: str | PathLike[str], wait: bool = False, out: str | PathLike[str] | None = None
) -> Submitted:
    """Submit a job to a running federation.

    Args:
        job: A job folder, or the name of one in `jobs/`.
        kit: An admin's kit.
        wait: Log progress until the job ends. If this process stops, the job goes on.
        out: A new folder for the run's results, which implies `wait`. A failed run leaves there what it has.

    Raises:
        RunError: The server cannot be reached, or the job failed.
    """
    folder = Path(job) if Path(job).exists() else shipped("jobs") / Path(job)
    if not (folder / "meta.json").is_file():
        raise InputError(f"{job} is not a job folder: it has no meta.json. Make one with 'octfl job export'.")
    if out is not None:
        require_new(Path(out))
    with admin_session(Path(kit)) as session, tempfile.TemporaryDirectory() as scratch:
        sites = connected_sites(session)
        job_id = session.submit_job(str(shutil.copytree(folder, Path(scratch, "job"))))  # NVFlare is picky about names
        log.info("Submitted job %s. Sites connected: %s", job_id, ", ".join(sites) or "none")
        if not wait and out is None:
            return Submitted(job_id)
        return Submitted(job_id, _collect(session, job_id, _follow(session, job_id), Path(out) if out else None))
