"""`octfl job status`: where a job's run stands, from what the server keeps in the job's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from octfl.common.text import printable, table
from octfl.flare.names import META_KEY
from octfl.flare.roster import Progress, Resumption

State = Literal["waiting", "running", "finished", "stopped"]
_STATES: dict[str, State] = {
    "SUBMITTED": "waiting",
    "DISPATCHED": "running",
    "RUNNING": "running",
    "FINISHED:COMPLETED": "finished",
}
_STOPPED_BECAUSE = {
    "FINISHED:ABANDONED": "the server stopped while it ran",
    "FINISHED:ABORTED": "an admin aborted it, or shut the server down",
    "FINISHED:ABNORMAL": "its process on the server died",
    "FINISHED:EXECUTION_EXCEPTION": "it failed",
    "FINISHED:CAN_NOT_SCHEDULE": "NVFlare gave up waiting for sites",
    "FINISHED:FAILED_TO_RUN": "it could not be started",
}


@dataclass(frozen=True)
class JobStatus:
    """Where a run stands.

    Attributes:
        job_id: The run's latest job, which is another than the one asked about once the run has been resumed.
        state: `waiting` to start, `running`, `finished`, or `stopped` before its end.
        reason: Why it waits or has stopped.
        round: The round that it is in, or got to. It is 0 before training, and `rounds` + 1 at the closing.
        rounds: The rounds that it is to have, or None before the coordinator has started.
        connected: The sites that the server hears from now, in the run or not.
        sites: The run's sites.
        waiting_for: Those whose answer the coordinator awaits.
        missing: The sites that are out of this round, of the one before or of the whole run, and why.
    """

    job_id: str
    state: State
    reason: str | None
    round: int
    rounds: int | None
    connected: list[str]
    sites: list[str]
    waiting_for: list[str]
    missing: dict[str, str]


def state_of(meta: Mapping[str, Any]) -> State:
    """A job's state in our words."""
    return _STATES.get(meta["status"], "stopped")


def progress_of(meta: Mapping[str, Any]) -> Progress | None:
    """How far a job's run has come, if the job or the one that it resumes has said."""
    if META_KEY in meta:
        return Progress.model_validate(meta[META_KEY])
    return resumed.progress if (resumed := Resumption.of(meta)) else None


def run_of(meta: Mapping[str, Any]) -> str:
    """The id of a job's run, which is that of the run's first job."""
    if (progress := progress_of(meta)) and progress.run:
        return progress.run
    return resumed.first_job if (resumed := Resumption.of(meta)) else meta["job_id"]


def deciding_job(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """The one of a run's jobs that says where the run stands. A later one may have been refused, as it was at work."""
    jobs = sorted(jobs, key=lambda meta: meta["submit_time"])
    if live := [meta for meta in jobs if state_of(meta) in ("running", "waiting")]:
        return live[0]
    begun = [meta for meta in jobs if (progress := progress_of(meta)) and progress.begun]
    return begun[-1] if begun and state_of(begun[-1]) == "finished" else jobs[-1]


def deployed_to(meta: Mapping[str, Any]) -> list[str]:
    """The sites that took a job as it began."""
    notes = (note.partition(": ") for note in meta.get("job_deploy_detail", []))
    return sorted(name for name, _, answer in notes if answer == "OK" and name != "server")


def reason_for(meta: Mapping[str, Any]) -> str | None:
    """Why a job waits or has stopped, with what NVFlare noted when it tried to start it."""
    tries = [line.partition(": ")[2] for line in meta.get("schedule_history", [])[-1:]]
    notes = [note for note in (*meta.get("job_deploy_detail", []), *tries) if not note.endswith((": OK", "scheduled"))]
    if state_of(meta) == "waiting":
        return "; ".join(notes) or None
    if state_of(meta) == "stopped":
        because = _STOPPED_BECAUSE.get(meta["status"], f"NVFlare calls it {meta['status']}")
        return f"{because} ({'; '.join(notes)})" if notes else because
    return None


def status_from(meta: Mapping[str, Any], connected: list[str]) -> JobStatus:
    """A job's status, from its metadata and NVFlare's list of sites, which keeps a lost one for two minutes."""
    known, state = progress_of(meta), state_of(meta)
    progress = known or Progress()
    before = {site: f"missed the round before: {why}" for site, why in progress.missed_before.items()}
    outside = {site: f"not in this run: {why}" for site, why in progress.left_out.items()}
    missing = (before if state == "running" else {}) | progress.missing | outside
    if state == "running":
        connected = [site for site in connected if site not in progress.disconnected]
    unreached = "no site is connected" if state == "waiting" and not connected else None
    return JobStatus(
        job_id=meta["job_id"],
        state=state,
        reason=unreached or reason_for(meta),
        round=progress.round,
        rounds=progress.rounds if known else None,
        connected=connected,
        sites=progress.sites,
        waiting_for=progress.waiting_for if state == "running" else [],
        missing=missing,
    )


def _when(status: JobStatus) -> str:
    if status.rounds is None or status.state == "finished":
        return ""
    if status.round > status.rounds:
        return " at its closing step"
    return f" in round {status.round} of {status.rounds}" if status.round else " before training"


def _part(site: str, status: JobStatus) -> str:
    if site in status.missing:
        return status.missing[site]
    if site not in status.sites:
        return "not in this run" if status.sites else ""
    return "working" if site in status.waiting_for else "taking part" if status.state == "running" else ""


def describe_status(status: JobStatus) -> str:
    """Put a status into words: the round, and each site's connection and part."""
    verb = {"waiting": "waits to start", "running": "is running", "finished": "has finished", "stopped": "stopped"}
    lines = [f"Job {status.job_id} {verb[status.state]}{_when(status)}{f': {status.reason}' if status.reason else ''}."]
    if status.state == "stopped":
        lines.append(f"To go on, run 'octfl job resume {status.job_id}'.")
    rows = [
        (site, "yes" if site in status.connected else "no", _part(site, status))
        for site in sorted({*status.connected, *status.sites, *status.missing})
    ]
    return "\n".join([*map(printable, lines), *(["", table([("site", "connected", ""), *rows])] if rows else [])])
