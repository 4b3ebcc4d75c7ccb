"""Submitting, following and resuming a job, as an admin would in NVFlare's console."""

import json
import re
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.flare.names import FAILURE_FILE, JOB_SETTINGS, META_KEY, PROGRESS_GROUP, RESULT_FOLDER
from octfl.flare.outcome import raise_failure, relay
from octfl.flare.roster import Progress, Resumption
from octfl.flare.session import LOSSES, Unanswered, admin_session, connected_sites
from octfl.flare.status import (
    JobStatus,
    deciding_job,
    deployed_to,
    progress_of,
    reason_for,
    run_of,
    state_of,
    status_from,
)
from octfl.reporting.stored import PROGRESS, SUMMARY
from octfl.storage.files import read_mapping, require_new, shipped, write_atomic, write_yaml
from octfl.storage.versions import Version

FINISHED = "FINISHED"
_RECONNECT_SECONDS = 5
_DOWNLOAD_TRIES = 3


@dataclass(frozen=True)
class Submitted:
    """A job's id, and the run's summary if `submit_job` or `resume_job` waited for it."""

    job_id: str
    summary: dict[str, Any] | None = None


def _follow(session: Session, job: str, seen: set[str] | None = None) -> dict[str, Any]:
    """Relay the job's progress, except the lines `seen` already, until it ends. Returns its final metadata."""
    seen = set() if seen is None else seen
    while not (meta := session.get_job_meta(job))["status"].startswith(FINISHED):
        lines = [f"Waiting to start: {why}"] if (why := reason_for(meta)) else []
        if meta["status"] == "RUNNING":
            # A job that is busy or ending may not answer in time. A lost server fails the next `get_job_meta`.
            with suppress(api_spec.JobNotRunning, api_spec.JobNotFound, *LOSSES):
                stats = session.show_stats(job, "server") or {}
                lines = (stats.get("server") or {}).get(PROGRESS_GROUP, {}).get("progress", [])
        relay(line for line in lines if line not in seen)
        seen.update(lines)
        time.sleep(1)
    return meta


def _collect(session: Session, job: str, meta: dict[str, Any], out: Path | None) -> dict[str, Any]:
    resume = f"To go on from its last finished round, run 'octfl job resume {job}'."
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "none")
        if meta.get("start_time"):  # a job that never started has nothing to download
            result = Path(session.download_job_result(job, scratch), "workspace", RESULT_FOLDER)
        if out and result.is_dir():
            for name in (FAILURE_FILE, PROGRESS):  # of the job that this one resumed
                (out / name).unlink(missing_ok=True)
            shutil.copytree(result, out, dirs_exist_ok=True)
        raise_failure(result, resume)
        if not (result / SUMMARY).exists():
            raise RunError(f"Job {job} stopped: {reason_for(meta) or 'it left no results'}. {resume}")
        return json.loads((result / SUMMARY).read_bytes())


def _await(kit: Path, job: str, out: Path | None) -> Submitted:
    """Follow a job to its end and fetch its results, however often the connection drops."""
    seen: set[str] = set()
    lost, downloads = False, 0
    while True:
        try:
            with admin_session(kit) as session:
                if lost:
                    log.info("The server answers again")
                lost = False
                meta = _follow(session, job, seen)
                downloads += 1
                return Submitted(job, _collect(session, job, meta, out))
        except Unanswered as error:
            if downloads >= _DOWNLOAD_TRIES:
                raise RunError(f"{error} To fetch the results, run 'octfl job resume {job} --out RUN'.") from error
            if not lost:
                log.warning("The connection to the server is lost. Trying again until it answers.")
            lost = True
            time.sleep(_RECONNECT_SECONDS)


def _submit(session: Session, folder: Path) -> str:
    sites = connected_sites(session)
    with tempfile.TemporaryDirectory() as scratch:
        job = session.submit_job(str(shutil.copytree(folder, Path(scratch, "job"))))  # NVFlare is picky about names
    log.info("Submitted job %s. Sites connected: %s", job, ", ".join(sites) or "none")
    return job


def submit_job(
    job: str | PathLike[str], *, kit: str | PathLike[str], wait: bool = False, out: str | PathLike[str] | None = None
) -> Submitted:
    """Submit a job to a running federation. It waits on the server until enough sites are connected.

    Args:
        job: A job folder, or the name of one in `jobs/`.
        kit: An admin's kit.
        wait: Log progress until the job ends, through any loss of the connection. If this process stops, the job
            goes on, and `resume_job` attaches to it again.
        out: A new folder for the run's results, which implies `wait`. A failed run leaves there what it has.

    Raises:
        RunError: The server cannot be reached, or the job failed.
    """
    folder = Path(job) if Path(job).exists() else shipped("jobs") / Path(job)
    if not (folder / "meta.json").is_file():
        raise InputError(f"{job} is not a job folder: it has no meta.json. Make one with 'octfl job export'.")
    if out is not None:
        require_new(Path(out))
    with admin_session(Path(kit)) as session:
        job_id = _submit(session, folder)
        if not connected_sites(session) and session.get_job_meta(job_id).get("min_clients", 1) <= 1:
            log.warning("The run will begin with the first site that connects. To wait for more, set 'min_sites'.")
    return _await(Path(kit), job_id, Path(out) if out else None) if wait or out else Submitted(job_id)


def _latest(session: Session, job: str) -> dict[str, Any]:
    """The metadata of the job that now stands for this job's run."""
    if not re.fullmatch(r"[\w-]+", job):
        raise InputError(f"'{job}' is not a job's id. Give the one that 'octfl job submit' printed.")
    meta = session.get_job_meta(job)
    others = [other for other in session.list_jobs(detailed=True) if other["job_id"] != job]
    return deciding_job([meta, *(other for other in others if run_of(other) == run_of(meta))])


def job_status(job_id: str, *, kit: str | PathLike[str]) -> JobStatus:
    """Return the round that a job's run is in, which sites are connected, and which are missing and why.

    Args:
        job_id: Any job of the run.
        kit: An admin's kit.
    """
    with admin_session(Path(kit)) as session:
        return status_from(_latest(session, job_id), connected_sites(session))


def _submit_again(session: Session, meta: dict[str, Any]) -> str:
    """Submit the job as the server has stored it, with a note of the run that it continues."""
    progress = (progress_of(meta) or Progress()).for_next_job()
    # Without its sites, a run that had hardly begun would go on with the first to reconnect.
    progress.sites = progress.sites or deployed_to(meta)
    note = Resumption(first_job=run_of(meta), progress=progress)
    with tempfile.TemporaryDirectory() as scratch:
        stored = Path(session.download_job_result(meta["job_id"], scratch), "job")
        if not (paths := list(stored.glob(f"*/*/config/{JOB_SETTINGS}"))):
            raise InputError(f"Job {meta['job_id']} is not one of octfl's. Give the id of a job that is.")
        for path in paths:
            settings = read_mapping(path, Version.SETTINGS)
            write_yaml(
                path, settings | {"resume_from": settings.get("resume_from") or note.first_job}, Version.SETTINGS
            )
        folder = paths[0].parents[2]
        described = json.loads((folder / "meta.json").read_bytes())
        described["custom_props"] = described.get("custom_props", {}) | {META_KEY: note.model_dump()}
        write_atomic(folder / "meta.json", json.dumps(described, indent=2))
        return _submit(session, folder)


def _holds_unfinished(out: Path, run: str) -> bool:
    """Whether `out` has what a job of this run left when it failed."""
    failed = (out / FAILURE_FILE).exists() and (out / PROGRESS).exists()
    return failed and read_mapping(out / PROGRESS, Version.SUMMARY).get("run") == run


def resume_job(
    job_id: str, *, kit: str | PathLike[str], wait: bool = False, out: str | PathLike[str] | None = None
) -> Submitted:
    """Have a stopped job's run go on from its last finished round, in a new job with the same settings.

    For a run that still waits, runs or has finished, nothing is submitted, and `wait` attaches to it.

    Args:
        job_id: Any job of the run.
        kit: An admin's kit.
        wait: Log progress until the job ends, through any loss of the connection.
        out: A folder for the run's results, which implies `wait`. It is new, or has what the stopped job left.

    Raises:
        RunError: The server cannot be reached, or the job failed.
    """
    with admin_session(Path(kit)) as session:
        meta = _latest(session, job_id)
        if out is not None and not _holds_unfinished(Path(out), run_of(meta)):
            require_new(Path(out))
        if state_of(meta) == "stopped":
            latest = _submit_again(session, meta)
        else:
            latest = meta["job_id"]
            log.info("Job %s is %s, so there is nothing to resume", latest, state_of(meta))
    return _await(Path(kit), latest, Path(out) if out else None) if wait or out else Submitted(latest)
