"""Submitting, monitoring and resuming a job through NVFlare's admin API."""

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
from octfl.flare.job_state import Progress, Resumption
from octfl.flare.names import FAILURE_FILE, JOB_SETTINGS, META_KEY, PROGRESS_GROUP, RESULT_FOLDER
from octfl.flare.outcome import raise_stored_failure, relay_log
from octfl.flare.session import CONNECTION_ERRORS, ServerUnreachable, admin_session, connected_sites
from octfl.flare.status import (
    JobMeta,
    JobStatus,
    current_job,
    deployed_sites,
    has_ended,
    progress_of,
    reason_for,
    run_id_of,
    state_of,
    status_from,
)
from octfl.reporting.stored import PROGRESS, SUMMARY
from octfl.storage.files import read_mapping, require_new, shipped, write_atomic, write_yaml
from octfl.storage.versions import Version

_POLL_SECONDS = 1
_RECONNECT_SECONDS = 5
_DOWNLOAD_ATTEMPTS = 3


@dataclass(frozen=True)
class Submitted:
    """A job's id, and the run's summary if `submit_job` or `resume_job` waited for it."""

    job_id: str
    summary: dict[str, Any] | None = None


def _progress_lines(session: Session, job_id: str, meta: JobMeta) -> list[str]:
    if meta["status"] == "RUNNING":
        # A job that is busy or ending may not answer in time. A lost server fails the next `get_job_meta`.
        with suppress(api_spec.JobNotRunning, api_spec.JobNotFound, *CONNECTION_ERRORS):
            stats = session.show_stats(job_id, "server") or {}
            server_stats = stats.get("server") or {}
            return server_stats.get(PROGRESS_GROUP, {}).get("progress", [])
    reason = reason_for(meta)
    return [f"Waiting to start: {reason}"] if reason else []


def _follow_job(session: Session, job_id: str, shown_lines: set[str]) -> JobMeta:
    """Log the job's progress until it ends, except the lines already shown. Returns its final metadata."""
    while True:
        meta = session.get_job_meta(job_id)
        if has_ended(meta):
            return meta
        lines = _progress_lines(session, job_id, meta)
        relay_log(line for line in lines if line not in shown_lines)
        shown_lines.update(lines)
        time.sleep(_POLL_SECONDS)


def _download_results(session: Session, job_id: str, meta: JobMeta, out: Path | None) -> dict[str, Any]:
    """Copy an ended job's results to `out`, and return its summary. Raises the job's failure, if it failed."""
    advice = f"To continue from its last finished round, run 'octfl job resume {job_id}'."
    with tempfile.TemporaryDirectory() as scratch:
        if meta.get("start_time"):  # a job that never started has nothing to download
            results = Path(session.download_job_result(job_id, scratch), "workspace", RESULT_FOLDER)
            if out and results.is_dir():
                for name in (FAILURE_FILE, PROGRESS):  # left by the job that this one resumed
                    (out / name).unlink(missing_ok=True)
                shutil.copytree(results, out, dirs_exist_ok=True)
            raise_stored_failure(results, advice)
            if (results / SUMMARY).exists():
                return json.loads((results / SUMMARY).read_bytes())
    raise RunError(f"Job {job_id} stopped: {reason_for(meta) or 'it left no results'}. {advice}")


def _wait_for_job(kit: Path, job_id: str, out: str | PathLike[str] | None) -> Submitted:
    """Follow a job to its end and download its results, reconnecting whenever the connection drops."""
    shown_lines: set[str] = set()
    disconnected = False
    downloads = 0
    while True:
        try:
            with admin_session(kit) as session:
                if disconnected:
                    log.info("The server answers again")
                disconnected = False
                meta = _follow_job(session, job_id, shown_lines)
                downloads += 1
                return Submitted(job_id, _download_results(session, job_id, meta, Path(out) if out else None))
        except ServerUnreachable as error:
            if downloads >= _DOWNLOAD_ATTEMPTS:
                raise RunError(f"{error} To fetch the results, run 'octfl job resume {job_id} --out RUN'.") from error
            if not disconnected:
                log.warning("The connection to the server is lost. Trying again until it answers.")
            disconnected = True
            time.sleep(_RECONNECT_SECONDS)


def _submit(session: Session, folder: Path) -> str:
    sites = connected_sites(session)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "job"))  # NVFlare refuses many folder names
        job_id = session.submit_job(str(copy))
    log.info("Submitted job %s. Sites connected: %s", job_id, ", ".join(sites) or "none")
    return job_id


def submit_job(
    job: str | PathLike[str], *, kit: str | PathLike[str], wait: bool = False, out: str | PathLike[str] | None = None
) -> Submitted:
    """Submit a job to a running federation. The server queues it until enough sites are connected.

    Args:
        job: A job folder, or the name of a built-in job in `jobs/`.
        kit: An admin's kit.
        wait: Log progress until the job ends, reconnecting if need be. If this process stops, the job keeps
            running, and `resume_job` attaches to it again.
        out: A new folder for the run's results, which implies `wait`. A failed run leaves its partial results there.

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
    if wait or out:
        return _wait_for_job(Path(kit), job_id, out)
    return Submitted(job_id)


def _current_job_of_run(session: Session, job_id: str) -> JobMeta:
    """The metadata of the job that now represents this job's run."""
    if not re.fullmatch(r"[\w-]+", job_id):
        raise InputError(f"'{job_id}' is not a job's id. Give the one that 'octfl job submit' printed.")
    meta = session.get_job_meta(job_id)
    run_id = run_id_of(meta)
    all_jobs = session.list_jobs(detailed=True)
    others = [other for other in all_jobs if other["job_id"] != job_id and run_id_of(other) == run_id]
    return current_job([meta, *others])


def job_status(job_id: str, *, kit: str | PathLike[str]) -> JobStatus:
    """Return the round that a job's run is in, which sites are connected, and which are missing and why.

    Args:
        job_id: Any job of the run.
        kit: An admin's kit.
    """
    with admin_session(Path(kit)) as session:
        return status_from(_current_job_of_run(session, job_id), connected_sites(session))


def _resubmit(session: Session, meta: JobMeta) -> str:
    """Submit the server's stored copy of a job again, set to resume its run. Returns the new job's id."""
    progress = (progress_of(meta) or Progress()).for_next_job()
    # Without a list of sites, a run that had hardly begun would continue with only the first one to reconnect.
    progress.sites = progress.sites or deployed_sites(meta)
    resumption = Resumption(first_job=run_id_of(meta), progress=progress)
    with tempfile.TemporaryDirectory() as scratch:
        download = Path(session.download_job_result(meta["job_id"], scratch))
        settings_files = list(download.glob(f"job/*/*/config/{JOB_SETTINGS}"))
        if not settings_files:
            raise InputError(f"Job {meta['job_id']} is not an octfl job. Give the id of one that is.")
        for path in settings_files:
            settings = read_mapping(path, Version.JOB)
            settings["resume_from"] = settings.get("resume_from") or resumption.first_job
            write_yaml(path, settings, Version.JOB)
        folder = settings_files[0].parents[2]
        new_meta = json.loads((folder / "meta.json").read_bytes())
        new_meta.setdefault("custom_props", {})[META_KEY] = resumption.model_dump()
        write_atomic(folder / "meta.json", json.dumps(new_meta, indent=2))
        return _submit(session, folder)


def _holds_failed_run(folder: Path, run_id: str) -> bool:
    """Whether a folder holds the partial results of a failed job of this run."""
    if not ((folder / FAILURE_FILE).exists() and (folder / PROGRESS).exists()):
        return False
    return read_mapping(folder / PROGRESS, Version.SUMMARY).get("run") == run_id


def resume_job(
    job_id: str, *, kit: str | PathLike[str], wait: bool = False, out: str | PathLike[str] | None = None
) -> Submitted:
    """Continue a stopped run from its last finished round, in a new job with the same settings.

    If the run is queued, running or finished, nothing is submitted, and `wait` attaches to its job.

    Args:
        job_id: Any job of the run.
        kit: An admin's kit.
        wait: Log progress until the job ends, reconnecting if need be.
        out: A folder for the run's results, which implies `wait`. It is new, or holds what the stopped job left.

    Raises:
        RunError: The server cannot be reached, or the job failed.
    """
    with admin_session(Path(kit)) as session:
        meta = _current_job_of_run(session, job_id)
        if out is not None and not _holds_failed_run(Path(out), run_id_of(meta)):
            require_new(Path(out))
        if state_of(meta) == "stopped":
            current_id = _resubmit(session, meta)
        else:
            current_id = meta["job_id"]
            log.info("Job %s is %s, so there is nothing to resume", current_id, state_of(meta))
    if wait or out:
        return _wait_for_job(Path(kit), current_id, out)
    return Submitted(current_id)
