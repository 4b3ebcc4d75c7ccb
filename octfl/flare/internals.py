"""Every use of NVFlare's private API. It has no public way to start a running job again at one site.

`tests/flare/test_internals.py` lists these names, and says which of them an upgrade of NVFlare has removed.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.fl_constant import RunProcessKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.job_def import Job, JobMetaKey
from nvflare.apis.job_scheduler_spec import DispatchInfo
from nvflare.app_common.storages.filesystem_storage import FilesystemStorage
from nvflare.fuel.f3.message import Message as CellMessage
from nvflare.private.admin_defs import Message, MsgHeader, ReturnCode
from nvflare.private.defs import (
    ERROR_MSG_PREFIX,
    CellChannel,
    CellChannelTopic,
    CellMessageHeaderKeys,
    ClientStatusKey,
    TrainingTopic,
)
from nvflare.private.fed.utils.fed_utils import extract_participants, split_gpus


class PathStorage(FilesystemStorage):
    """Storage whose relative URIs start from `base`. An absolute URI keeps its meaning."""

    def __init__(self, base: Path, root_dir: str, uri_root: str) -> None:
        super().__init__(root_dir, uri_root)
        self._base = base

    def _object_path(self, uri: str) -> str:
        return super()._object_path(str(self._base / uri))


def never_end_for_lost_sites(controller: Controller) -> None:
    """Keep NVFlare from ending the controller's job when too few sites are left."""
    controller.communicator._dead_client_grace = math.inf


def simulator_processes(engine: Any) -> int:
    """The number of sites that NVFlare's simulator keeps running at once."""
    groups = len(split_gpus(engine.args.gpu)) if engine.args.gpu else 1
    return groups * engine.args.threads


def deployment_targets(job: Job) -> dict[str, list[str]]:
    """The names in the job's deploy map, by app."""
    return {app: extract_participants(targets) for app, targets in job.get_deployment().items()}


def watch_sites(engine: Any, callback: Callable[[str, list[str]], None]) -> None:
    """Have `callback` told a site's login token and the jobs that it lists, at each heartbeat or end of a job."""

    def on_message(message: CellMessage) -> None:
        jobs = message.get_header(CellMessageHeaderKeys.JOB_IDS) or []
        callback(message.get_header(CellMessageHeaderKeys.TOKEN), jobs)

    for topic in (CellChannelTopic.HEART_BEAT, CellChannelTopic.REPORT_JOB_FAILURE):
        engine.get_cell().core_cell.add_incoming_request_filter(CellChannel.SERVER_MAIN, topic, on_message)


def is_connected(engine: Any, client: Client) -> bool:
    """A site behind a relay counts as connected while the relay is, until its heartbeats are missed."""
    first_hop = client.get_fqcn().partition(".")[0]
    return engine.get_cell().core_cell.is_cell_connected(first_hop)


def store_workspace(job_id: str, fl_ctx: FLContext) -> None:
    """Move a job's folder into the job store, as NVFlare does when a job ends."""
    fl_ctx.get_engine().job_runner._save_workspace(fl_ctx, job_id=job_id)


def _succeeded(reply: Message | None) -> bool | None:
    if not reply:
        return None
    return_code = reply.get_header(MsgHeader.RETURN_CODE, ReturnCode.OK)
    return return_code == ReturnCode.OK and not str(reply.body).startswith(ERROR_MSG_PREFIX)


class RunningJob:
    """The server's handle on a job that has started. A request to a site returns None if the site does not answer."""

    def __init__(self, engine: Any, job_id: str) -> None:
        self._engine = engine
        self._job_id = job_id
        self._process = engine.run_processes[job_id]

    def has_process(self) -> bool:
        """Whether the job's process on the server is still there."""
        return self._job_id in self._engine.run_processes

    def definition(self) -> Job | None:
        """The job, unless it has yet to be listed as running, or has been aborted."""
        job = self._engine.job_runner.running_jobs.get(self._job_id)
        return job if job and not job.run_aborted else None

    def participants(self) -> list[Client]:
        """The job's sites, each under the login with which it joined."""
        return list(self._process[RunProcessKey.PARTICIPANTS].values())

    def add_participant(self, job: Job, client: Client) -> None:
        """List the site among the job's participants, under its current login."""
        participants = [other for other in self.participants() if other.name != client.name]
        participants.append(client)
        self._process[RunProcessKey.PARTICIPANTS] = {member.token: member for member in participants}
        job.meta[JobMetaKey.JOB_CLIENTS] = [member.to_dict() for member in participants]

    def ignore_outcome(self, site: str) -> None:
        """Keep the end of a site's process from failing the job, or delaying its end."""
        self._engine.job_runner.resolve_client_outcome(self._job_id, site)

    def runs_at(self, client: Client) -> bool | None:
        """Ask the site whether it has a process for the job."""
        reply = self._send(client, Message(TrainingTopic.CHECK_STATUS, ""))
        if not reply or not _succeeded(reply):
            return None
        running_jobs = json.loads(reply.body)[ClientStatusKey.RUNNING_JOBS]
        return any(running[ClientStatusKey.JOB_ID] == self._job_id for running in running_jobs)

    def deploy(self, job: Job, app: str, client: Client, fl_ctx: FLContext) -> bool | None:
        """Send the job's app to one site, and return whether the site accepts it."""
        content = job.get_application(app, fl_ctx)
        return _succeeded(self._send(client, self._engine.job_runner._make_deploy_message(job, content, app, fl_ctx)))

    def start(self, job: Job, site: str, dispatch: DispatchInfo, fl_ctx: FLContext) -> bool | None:
        """Have one site start the job's process, and return whether it has."""
        replies = self._engine.start_client_job(job, {site: dispatch}, fl_ctx)
        return _succeeded(replies[0].reply) if replies else None

    def _send(self, client: Client, message: Message) -> Message | None:
        server = self._engine.server.admin_server
        with self._engine.new_context() as fl_ctx:
            replies = server.send_requests({client.token: message}, fl_ctx, timeout_secs=server.timeout, optional=True)
        return replies[0].reply if replies else None
