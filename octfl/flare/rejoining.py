"""Starting a running job at a site that has lost it, or never had it. NVFlare does so only as a job begins."""

import json
import time
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.fl_constant import RunProcessKey, SystemComponents
from nvflare.apis.job_def import ALL_SITES, Job, JobMetaKey, get_job_meta_study
from nvflare.apis.job_scheduler_spec import DispatchInfo
from nvflare.private.admin_defs import Message, MsgHeader, ReturnCode
from nvflare.private.defs import ERROR_MSG_PREFIX, ClientStatusKey, TrainingTopic
from nvflare.private.fed.utils.fed_utils import extract_participants
from nvflare.security.study_registry import StudyRegistryService
from nvflare.utils.job_launcher_utils import get_resource_manager_spec

from octfl.common.progress import log
from octfl.federation.server.attendance import DISCONNECTED, RESTARTED, STOPPED
from octfl.flare.names import META_KEY
from octfl.flare.roster import Progress, Standing, read_progress, write_standings

NO_GPU = "it has no free GPU (declare one in its kit, or lower 'gpus')"
REFUSED = "its kit refuses the job (run 'octfl site check' there)"
NOT_STARTED = "the job has not started there (see log.txt in its kit)"
GRACE_SECONDS = 20
"""How long a site whose connection has closed is still waited for. NVFlare tries to connect again every 10 s."""
_QUICK_TRIES = 3
_LONGEST_PAUSE, _STEADY_SECONDS = 300, 300


@dataclass
class Seat:
    """One site in one job. Times are those of `time.monotonic`.

    Attributes:
        token: The site's login, which is new each time that it restarts.
        why: The reason that no job process runs under that login, or None if one does.
        due: Until when the site is waited for while it is not connected.
        dropped: When its connection was last seen closed, by the clock of `time.time`.
        work: The answer that is awaited from the site: a new `why`.
    """

    token: str | None = None
    why: str | None = NOT_STARTED
    due: float = 0
    dropped: float = 0
    process: int = 0
    failures: int = 0
    next_try: float = 0
    started: float = 0
    doubted: bool = False
    work: Future[str | None] | None = None

    def heard(self, heartbeat: float | None, now: float) -> bool:
        """Whether the site is connected, given its last heartbeat, or None if its connection is closed.

        A new connection counts only from its first heartbeat or login, which shows whether the site has restarted.
        """
        if heartbeat is None:
            self.dropped = time.time()
            return False
        confirmed = heartbeat > self.dropped
        if confirmed or time.time() < self.dropped + GRACE_SECONDS:
            self.due = now + GRACE_SECONDS
        return confirmed

    def log_in(self, token: str) -> None:
        """Note a new login, under which nothing runs yet."""
        self.why = RESTARTED if self.token else NOT_STARTED
        self.token, self.process, self.failures, self.next_try, self.work = token, self.process + 1, 0, 0, None

    def learn(self, why: str | None, now: float) -> None:
        """Take in whether the job runs there. The pause before the next start doubles with each failure in a row."""
        if why is None:
            self.started = now if self.why else self.started
        else:
            if self.why is None:
                self.process += 1
                self.failures = 0 if now - self.started > _STEADY_SECONDS else self.failures
            self.next_try, self.failures = now + min(2**self.failures, _LONGEST_PAUSE), self.failures + 1
        self.why = why

    def standing(self, connected: bool, now: float) -> Standing:
        """What the coordinator is told."""
        if not connected:
            return Standing(process=self.process, why=DISCONNECTED, expected=now < self.due)
        passing = self.why in (RESTARTED, STOPPED, NOT_STARTED) and self.failures <= _QUICK_TRIES
        return Standing(process=self.process, why=self.why, expected=passing)


class JobWatch:
    """The server's watch over the sites of one job. Sites that it has not yet heard from are waited for until `due`."""

    def __init__(self, engine: Any, job: str, folder: Path, workers: Executor, due: float) -> None:
        self._engine, self._id, self._folder, self._workers, self._due = engine, job, folder, workers, due
        self._process, now = engine.run_processes[job], time.monotonic()
        self._seats = {
            client.name: Seat(token, why=None, due=now + GRACE_SECONDS, started=now)
            for token, client in self._process[RunProcessKey.PARTICIPANTS].items()
        }
        self._first = set(self._seats)
        for site in self._seats:  # else the end of one site's process would fail the job, or hold up its end
            engine.job_runner.resolve_client_outcome(job, site)
        self._told: dict[str, Standing] = {}
        self._progress: Progress | None = None

    def doubt(self, token: str) -> None:
        """Have the site with this login asked whether it still runs the job."""
        for seat in list(self._seats.values()):
            if seat.token == token and seat.why is None:
                seat.doubted = True

    def tick(self) -> None:
        """Bring the job's metadata and the coordinator up to date, and start the job wherever the run lacks it."""
        if (progress := read_progress(self._folder)) and progress != self._progress:
            with self._engine.new_context() as fl_ctx:
                jobs = self._engine.get_component(SystemComponents.JOB_MANAGER)
                jobs.update_meta(self._id, {META_KEY: progress.model_dump()}, fl_ctx)
            self._progress = progress
        job = self._engine.job_runner.running_jobs.get(self._id)
        if not job or job.run_aborted or (progress and progress.ended):
            return
        wanted, now = set(progress.sites if progress else []) or self._first, time.monotonic()
        clients = {c.name: c for c in self._engine.get_clients() if self._connected(c) and _app_for(job, c.name)}
        standings = {}
        for site in sorted(wanted | clients.keys()):
            seat = self._seats.setdefault(site, Seat(due=self._due))
            connected = seat.heard(clients[site].last_connect_time if site in clients else None, now)
            if connected:
                self._attend(job, clients[site], seat, now, wanted=site in wanted)
            standings[site] = seat.standing(connected, now)
        if standings != self._told:
            write_standings(self._folder, standings)
            self._told = standings

    def _connected(self, client: Client) -> bool:
        """A site behind a relay counts as connected while the relay is, until its heartbeats are missed."""
        return self._engine.get_cell().core_cell.is_cell_connected(client.get_fqcn().partition(".")[0])

    def _attend(self, job: Job, client: Client, seat: Seat, now: float, *, wanted: bool) -> None:
        if seat.token != client.token:
            seat.log_in(client.token)
        if seat.work and seat.work.done():
            work, seat.work = seat.work, None
            if error := work.exception():
                log.warning("Job %s could not be started at %s: %r", self._id, client.name, error)
            seat.learn(seat.why if error else work.result(), now)
        if seat.work or not wanted:
            return
        if seat.why is None and seat.doubted:
            seat.doubted, seat.work = False, self._workers.submit(self._check, client)
        elif seat.why and now >= seat.next_try:
            others = self._process[RunProcessKey.PARTICIPANTS].values()
            members = [*(other for other in others if other.name != client.name), client]
            self._process[RunProcessKey.PARTICIPANTS] = {member.token: member for member in members}
            job.meta[JobMetaKey.JOB_CLIENTS] = [member.to_dict() for member in members]
            seat.work = self._workers.submit(self._start, job, client, seat.why)

    def _send(self, client: Client, message: Message) -> Message | None:
        server = self._engine.server.admin_server
        with self._engine.new_context() as fl_ctx:
            replies = server.send_requests({client.token: message}, fl_ctx, timeout_secs=server.timeout, optional=True)
        return replies[0].reply if replies else None

    def _runs_job(self, client: Client) -> bool | None:
        """Whether the site has a process for the job, or None if it does not say."""
        reply = self._send(client, Message(TrainingTopic.CHECK_STATUS, ""))
        if not (reply and _succeeded(reply)):
            return None
        running = json.loads(reply.body)[ClientStatusKey.RUNNING_JOBS]
        return any(found[ClientStatusKey.JOB_ID] == self._id for found in running)

    def _check(self, client: Client) -> str | None:
        return STOPPED if self._runs_job(client) is False else None

    def _start(self, job: Job, client: Client, why: str) -> str | None:
        """Deploy, reserve and start as NVFlare does, so that the site applies its own policy again.

        Returns None if the job then runs there, and else the reason, which stays `why` if the site is silent.
        """
        if (runs := self._runs_job(client)) is not False:
            return None if runs else why
        site, app = client.name, _app_for(job, client.name)
        with self._engine.new_context() as fl_ctx:
            content = job.get_application(app, fl_ctx)
            reply = self._send(client, self._engine.job_runner._make_deploy_message(job, content, app, fl_ctx))
            if not (reply and _succeeded(reply)):
                return REFUSED if reply else why
            needs = get_resource_manager_spec(job.meta, site)
            enough, token = self._engine.check_client_resources(job, {site: needs}, fl_ctx).get(site, (False, ""))
            if not enough:
                return NO_GPU if needs else why
            replies = self._engine.start_client_job(job, {site: DispatchInfo(app, needs, token)}, fl_ctx)
        if not (replies and replies[0].reply):
            return why
        return None if _succeeded(replies[0].reply) else NOT_STARTED


def _succeeded(reply: Message) -> bool:
    refused = reply.get_header(MsgHeader.RETURN_CODE, ReturnCode.OK) != ReturnCode.OK
    return not (refused or str(reply.body).startswith(ERROR_MSG_PREFIX))


def _app_for(job: Job, site: str) -> str | None:
    """The app that the job has for a site, if the job is meant for it."""
    registry = StudyRegistryService.get_registry()
    enrolled = registry.get_sites(get_job_meta_study(job.meta)) if registry else None
    if enrolled is not None and site not in enrolled:
        return None
    apps = job.get_deployment().items()
    return next(
        (
            app
            for app, to in apps
            if any(name == site or name.upper() == ALL_SITES for name in extract_participants(to))
        ),
        None,
    )
