"""Restarting a running job at a site that has lost it, or never had it. NVFlare deploys a job only as it begins."""

import time
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.fl_constant import SystemComponents
from nvflare.apis.job_def import ALL_SITES, Job, get_job_meta_study
from nvflare.apis.job_scheduler_spec import DispatchInfo
from nvflare.security.study_registry import StudyRegistryService
from nvflare.utils.job_launcher_utils import get_resource_manager_spec

from octfl.common.progress import log
from octfl.federation.server.link import DISCONNECTED, RESTARTED, STOPPED
from octfl.flare.internals import RunningJob, deployment_targets, is_connected
from octfl.flare.job_state import Progress, SiteStatus, read_progress, write_site_statuses
from octfl.flare.names import META_KEY

NO_GPU = "it has no free GPU (declare one in its kit, or lower 'gpus')"
REFUSED = "its kit refuses the job (run 'octfl site check' there)"
NOT_STARTED = "the job has not started there (see log.txt in its kit)"

_GRACE_SECONDS = 20  # the wait for a site whose connection has closed; NVFlare reconnects every 10 s
_TRANSIENT_FAILURES = 3  # after more failures in a row, the coordinator stops waiting for the site
_MAX_BACKOFF_SECONDS = 300
_STABLE_SECONDS = 300  # a job process that has run this long resets the backoff


@dataclass
class SiteTracker:
    """The server's record of one site in one job. Times are from `time.monotonic` unless stated.

    Attributes:
        token: The site's login token, which is new each time that the site restarts.
        absence: The reason that no job process runs under that login, or None if one does.
        wait_until: The time until which a disconnected site is waited for.
        disconnected_at: When its connection was last seen closed, from `time.time` like NVFlare's heartbeats.
        process: A counter that rises whenever the site's job process is lost.
        failures: How many times in a row the job process has died or failed to start.
        next_start: The earliest time of the next attempt to start it.
        started_at: When it last started.
        needs_check: Whether there is a sign that it has ended.
        request: The pending request to the site. Its result is the new `absence`.
    """

    token: str | None = None
    absence: str | None = NOT_STARTED
    wait_until: float = 0
    disconnected_at: float = 0
    process: int = 0
    failures: int = 0
    next_start: float = 0
    started_at: float = 0
    needs_check: bool = False
    request: Future[str | None] | None = None

    def record_heartbeat(self, heartbeat: float | None, now: float) -> bool:
        """Record the time of the last heartbeat, or None for a closed connection. Returns whether it is connected.

        A new connection counts only from its first heartbeat or login, which shows whether the site has restarted.
        """
        if heartbeat is None:
            self.disconnected_at = time.time()
            return False
        connected = heartbeat > self.disconnected_at
        if connected or time.time() < self.disconnected_at + _GRACE_SECONDS:
            self.wait_until = now + _GRACE_SECONDS
        return connected

    def record_login(self, token: str) -> None:
        """Record a new login, under which no job process runs yet."""
        self.absence = RESTARTED if self.token else NOT_STARTED
        self.token = token
        self.process += 1
        self.failures = 0
        self.next_start = 0
        self.request = None

    def record_outcome(self, absence: str | None, now: float) -> None:
        """Record why the job does not run at the site, or None if it does. Restarts back off exponentially."""
        was_running = self.absence is None
        self.absence = absence
        if absence is None:
            if not was_running:
                self.started_at = now
            return
        if was_running:
            self.process += 1
            if now - self.started_at > _STABLE_SECONDS:
                self.failures = 0
        self.next_start = now + min(2**self.failures, _MAX_BACKOFF_SECONDS)
        self.failures += 1

    def status(self, connected: bool, now: float) -> SiteStatus:
        """The site's status, for the coordinator."""
        if not connected:
            return SiteStatus(process=self.process, absence=DISCONNECTED, transient=now < self.wait_until)
        transient = self.absence in (RESTARTED, STOPPED, NOT_STARTED) and self.failures <= _TRANSIENT_FAILURES
        return SiteStatus(process=self.process, absence=self.absence, transient=transient)


class JobMonitor:
    """Tracks the sites of one running job, and starts the job wherever the run lacks it."""

    def __init__(self, engine: Any, job_id: str, job_folder: Path, workers: Executor, wait_until: float) -> None:
        """A site that has not connected since the server started is waited for until `wait_until`."""
        self._engine = engine
        self._job_id = job_id
        self._job_folder = job_folder
        self._workers = workers
        self._wait_until = wait_until
        self.job = RunningJob(engine, job_id)
        self._published_statuses: dict[str, SiteStatus] = {}
        self._stored_progress: Progress | None = None
        now = time.monotonic()
        self._trackers = {
            client.name: SiteTracker(client.token, absence=None, wait_until=now + _GRACE_SECONDS, started_at=now)
            for client in self.job.participants()
        }
        self._initial_sites = set(self._trackers)
        for site in self._trackers:
            self.job.ignore_outcome(site)

    def schedule_check(self, token: str) -> None:
        """At the next `tick`, ask the site with this login token whether it still runs the job."""
        for tracker in list(self._trackers.values()):
            if tracker.token == token and tracker.absence is None:
                tracker.needs_check = True

    def tick(self) -> None:
        """Update the job's metadata and the sites' statuses, and send any request that is due."""
        progress = read_progress(self._job_folder)
        if progress and progress != self._stored_progress:
            self._store_progress(progress)
        job = self.job.definition()
        if not job or (progress and progress.ended):
            return
        run_sites = set(progress.sites) if progress and progress.sites else self._initial_sites
        statuses = self._update_sites(job, run_sites)
        if statuses != self._published_statuses:
            write_site_statuses(self._job_folder, statuses)
            self._published_statuses = statuses

    def _store_progress(self, progress: Progress) -> None:
        with self._engine.new_context() as fl_ctx:
            job_manager = self._engine.get_component(SystemComponents.JOB_MANAGER)
            job_manager.update_meta(self._job_id, {META_KEY: progress.model_dump()}, fl_ctx)
        self._stored_progress = progress

    def _update_sites(self, job: Job, run_sites: set[str]) -> dict[str, SiteStatus]:
        now = time.monotonic()
        clients = {
            client.name: client
            for client in self._engine.get_clients()
            if is_connected(self._engine, client) and _app_for(job, client.name)
        }
        statuses = {}
        for site in sorted(run_sites | clients.keys()):
            tracker = self._trackers.setdefault(site, SiteTracker(wait_until=self._wait_until))
            heartbeat = clients[site].last_connect_time if site in clients else None
            connected = tracker.record_heartbeat(heartbeat, now)
            if connected:
                self._collect_outcome(clients[site], tracker, now)
                if site in run_sites and tracker.request is None:
                    self._submit_due_request(job, clients[site], tracker, now)
            statuses[site] = tracker.status(connected, now)
        return statuses

    def _collect_outcome(self, client: Client, tracker: SiteTracker, now: float) -> None:
        """Record a new login, or the result of a request that has finished."""
        if tracker.token != client.token:
            tracker.record_login(client.token)
        request = tracker.request
        if request is None or not request.done():
            return
        tracker.request = None
        if error := request.exception():
            log.warning("Job %s could not be started at %s: %r", self._job_id, client.name, error)
            tracker.record_outcome(tracker.absence, now)
        else:
            tracker.record_outcome(request.result(), now)

    def _submit_due_request(self, job: Job, client: Client, tracker: SiteTracker, now: float) -> None:
        if tracker.absence is None and tracker.needs_check:
            tracker.needs_check = False
            tracker.request = self._workers.submit(self._check_job, client)
        elif tracker.absence and now >= tracker.next_start:
            self.job.add_participant(job, client)
            tracker.request = self._workers.submit(self._start_job, job, client, tracker.absence)

    def _check_job(self, client: Client) -> str | None:
        return STOPPED if self.job.runs_at(client) is False else None

    def _start_job(self, job: Job, client: Client, absence: str) -> str | None:
        """Deploy the job, reserve resources and start it as NVFlare does, so that the site applies its policy again.

        Returns None if the job then runs, and else the reason. That stays `absence` if the site does not answer.
        """
        running = self.job.runs_at(client)
        if running is None:
            return absence
        if running:
            return None
        site = client.name
        app = _app_for(job, site) or ""
        with self._engine.new_context() as fl_ctx:
            accepted = self.job.deploy(job, app, client, fl_ctx)
            if not accepted:
                return absence if accepted is None else REFUSED
            resources = get_resource_manager_spec(job.meta, site)
            reservations = self._engine.check_client_resources(job, {site: resources}, fl_ctx)
            reserved, token = reservations.get(site, (False, ""))
            if not reserved:
                return NO_GPU if resources else absence
            started = self.job.start(job, site, DispatchInfo(app, resources, token), fl_ctx)
        if started is None:
            return absence
        return None if started else NOT_STARTED


def _app_for(job: Job, site: str) -> str | None:
    """The name of the app that the job deploys to a site, or None if the job is not meant for it."""
    registry = StudyRegistryService.get_registry()
    enrolled = registry.get_sites(get_job_meta_study(job.meta)) if registry else None
    if enrolled is not None and site not in enrolled:
        return None
    for app, names in deployment_targets(job).items():
        if any(name == site or name.upper() == ALL_SITES for name in names):
            return app
    return None
