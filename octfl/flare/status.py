"""`octfl job status`: a run's state and progress, from the metadata that the server keeps for each job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from octfl.common.text import printable, table
from octfl.flare.job_state import Progress, Resumption
from octfl.flare.names import META_KEY

JobMeta = Mapping[str, Any]
JobState = Literal["waiting", "running", "finished", "stopped"]

_STATES: dict[str, JobState] = {
    "SUBMITTED": "waiting",
    "DISPATCHED": "running",
    "RUNNING": "running",
    "FINISHED:COMPLETED": "finished",
}
_STOP_REASONS = {
    "FINISHED:ABANDONED": "the server stopped while it ran",
    "FINISHED:ABORTED": "an admin aborted it, or shut the server down",
    "FINISHED:ABNORMAL": "its process on the server died",
    "FINISHED:EXECUTION_EXCEPTION": "it failed",
    "FINISHED:CAN_NOT_SCHEDULE": "NVFlare gave up waiting for sites",
    "FINISHED:FAILED_TO_RUN": "it could not be started",
}
_VERBS = {"waiting": "waits to start", "running": "is running", "finished": "has finished", "stopped": "stopped"}


@dataclass(frozen=True)
class JobStatus:
    """A run's state and progress.

    Attributes:
        job_id: The run's latest job. Once the run has been resumed, this differs from its first job.
        state: `waiting` to start, `running`, `finished`, or `stopped` before its end.
        reason: Why it waits or has stopped.
        round: The current or last round. It is 0 before training, and `rounds` + 1 during the closing step.
        rounds: The planned number of rounds, or None before the coordinator has started.
        connected: The sites that are connected to the server, whether or not they are in the run.
        sites: The run's sites.
        waiting_for: The sites whose reply is pending.
        missing: The sites that are out of this round, of the previous one or of the whole run, and why.
    """

    job_id: str
    state: JobState
    reason: str | None
    round: int
    rounds: int | None
    connected: list[str]
    sites: list[str]
    waiting_for: list[str]
    missing: dict[str, str]


def has_ended(meta: JobMeta) -> bool:
    """Whether a job has ended, in success or not."""
    return meta["status"].startswith("FINISHED")


def state_of(meta: JobMeta) -> JobState:
    """Reduce NVFlare's many job statuses to four states."""
    return _STATES.get(meta["status"], "stopped")


def progress_of(meta: JobMeta) -> Progress | None:
    """The progress that a job has reported, or else that of the job that it resumes."""
    if META_KEY in meta:
        return Progress.model_validate(meta[META_KEY])
    resumption = Resumption.from_meta(meta)
    return resumption.progress if resumption else None


def run_id_of(meta: JobMeta) -> str:
    """The id of a job's run, which is the id of the run's first job."""
    progress = progress_of(meta)
    if progress and progress.run:
        return progress.run
    resumption = Resumption.from_meta(meta)
    return resumption.first_job if resumption else meta["job_id"]


def _has_begun(meta: JobMeta) -> bool:
    progress = progress_of(meta)
    return progress is not None and progress.begun


def current_job(jobs: list[JobMeta]) -> JobMeta:
    """Choose the job that represents a run. It is not always the latest, which may have found the run locked."""
    jobs = sorted(jobs, key=lambda meta: meta["submit_time"])
    active = [meta for meta in jobs if state_of(meta) in ("running", "waiting")]
    if active:
        return active[0]
    begun = [meta for meta in jobs if _has_begun(meta)]
    if begun and state_of(begun[-1]) == "finished":
        return begun[-1]
    return jobs[-1]


def deployed_sites(meta: JobMeta) -> list[str]:
    """The sites that accepted a job when it was deployed."""
    outcomes = (detail.partition(": ") for detail in meta.get("job_deploy_detail", []))
    return sorted(name for name, _, outcome in outcomes if outcome == "OK" and name != "server")


def reason_for(meta: JobMeta) -> str | None:
    """Why a job waits or has stopped, with any problems that NVFlare met when it tried to start it."""
    details = list(meta.get("job_deploy_detail", []))
    if history := meta.get("schedule_history"):
        _timestamp, _, last_attempt = history[-1].partition(": ")
        details.append(last_attempt)
    problems = "; ".join(detail for detail in details if not detail.endswith((": OK", "scheduled")))
    if state_of(meta) == "waiting":
        return problems or None
    if state_of(meta) == "stopped":
        reason = _STOP_REASONS.get(meta["status"], f"its status in NVFlare is {meta['status']}")
        return f"{reason} ({problems})" if problems else reason
    return None


def status_from(meta: JobMeta, connected: list[str]) -> JobStatus:
    """Build a job's status from its metadata and NVFlare's list of `connected` sites."""
    state = state_of(meta)
    reported = progress_of(meta)
    progress = reported or Progress()
    missing = {}
    if state == "running":
        missing = {site: f"missed the round before: {why}" for site, why in progress.missed_before.items()}
        connected = [
            site for site in connected if site not in progress.disconnected
        ]  # NVFlare notices two minutes late
    missing |= progress.missing
    missing |= {site: f"not in this run: {why}" for site, why in progress.left_out.items()}
    return JobStatus(
        job_id=meta["job_id"],
        state=state,
        reason="no site is connected" if state == "waiting" and not connected else reason_for(meta),
        round=progress.round,
        rounds=progress.rounds if reported else None,
        connected=connected,
        sites=progress.sites,
        waiting_for=progress.waiting_for if state == "running" else [],
        missing=missing,
    )


def _describe_stage(status: JobStatus) -> str:
    if status.rounds is None or status.state == "finished":
        return ""
    if status.round == 0:
        return " before training"
    if status.round > status.rounds:
        return " at its closing step"
    return f" in round {status.round} of {status.rounds}"


def _describe_site(site: str, status: JobStatus) -> str:
    if site in status.missing:
        return status.missing[site]
    if site not in status.sites:
        return "not in this run" if status.sites else ""
    if site in status.waiting_for:
        return "working"
    return "taking part" if status.state == "running" else ""


def describe_status(status: JobStatus) -> str:
    """Format a status as text: one line on the run, and a table of the sites."""
    reason = f": {status.reason}" if status.reason else ""
    lines = [printable(f"Job {status.job_id} {_VERBS[status.state]}{_describe_stage(status)}{reason}.")]
    if status.state == "stopped":
        lines.append(printable(f"To continue, run 'octfl job resume {status.job_id}'."))
    rows = [
        (site, "yes" if site in status.connected else "no", _describe_site(site, status))
        for site in sorted({*status.connected, *status.sites, *status.missing})
    ]
    if rows:
        lines += ["", table([("site", "connected", ""), *rows])]
    return "\n".join(lines)
