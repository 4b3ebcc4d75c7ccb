"""What runs in the server's own process: it ends dead jobs, keeps waiting ones alive, and watches running ones."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, SystemComponents
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import JobMetaKey, RunStatus
from nvflare.apis.utils.job_utils import get_event_job_id
from nvflare.fuel.f3.message import Message
from nvflare.private.defs import CellChannel, CellChannelTopic, CellMessageHeaderKeys

from octfl.common.progress import log
from octfl.flare.names import JOB_SETTINGS
from octfl.flare.rejoining import JobWatch
from octfl.flare.roster import is_supervised, write_standings

_TICK_SECONDS = 0.5
_RECONNECT_SECONDS = 45  # after the server starts; a site tries every 10 s, and then sends a heartbeat every 10 s
_SCHEDULING_SECONDS = 5
_TRIES_KEPT = 2  # NVFlare then tries again 20 s later


class Supervisor:
    """The handler of the server's events. In any other process, none of them comes."""

    def __init__(self) -> None:
        self._engine: Any = None
        self._watches: dict[str, JobWatch] = {}
        self._stopping = threading.Event()
        self._workers = ThreadPoolExecutor(16, thread_name_prefix="octfl-rejoin")
        self._sites_due = 0.0

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Act on one of NVFlare's events."""
        if event_type == EventType.SYSTEM_START:
            self._start(fl_ctx)
        elif event_type == EventType.SYSTEM_END:
            self._stopping.set()
        elif event_type == EventType.JOB_DEPLOYED:
            job = fl_ctx.get_prop(FLContextKey.JOB_RUN_NUMBER)
            if Path(self._engine.get_workspace().get_app_dir(job), "config", JOB_SETTINGS).exists():
                write_standings(self._folder(job), {})
        elif event_type == EventType.JOB_STARTED and is_supervised(self._folder(job := get_event_job_id(fl_ctx))):
            self._watches[job] = JobWatch(self._engine, job, self._folder(job), self._workers, self._sites_due)

    def _folder(self, job: str) -> Path:
        return Path(self._engine.get_workspace().get_run_dir(job))

    def _start(self, fl_ctx: FLContext) -> None:
        self._engine, self._sites_due = fl_ctx.get_engine(), time.monotonic() + _RECONNECT_SECONDS
        for topic in (CellChannelTopic.HEART_BEAT, CellChannelTopic.REPORT_JOB_FAILURE):
            self._engine.get_cell().core_cell.add_incoming_request_filter(
                CellChannel.SERVER_MAIN, topic, self._overhear
            )
        threading.Thread(target=self._run, name="octfl-supervisor", daemon=True).start()
        self._end_dead_jobs(fl_ctx)

    def _end_dead_jobs(self, fl_ctx: FLContext) -> None:
        """End the jobs that ran when the server last stopped, and store their logs as for any job that ends."""
        jobs = self._engine.get_component(SystemComponents.JOB_MANAGER)
        for job in jobs.get_jobs_by_status([RunStatus.RUNNING, RunStatus.DISPATCHED], fl_ctx):
            jobs.set_status(job.job_id, RunStatus.ABANDONED, fl_ctx)
            self._engine.job_runner._save_workspace(fl_ctx, job_id=job.job_id)

    def _overhear(self, message: Message) -> None:
        """A heartbeat lists a site's jobs, and the report of a process's end lists none. Either is only a hint."""
        running = message.get_header(CellMessageHeaderKeys.JOB_IDS) or []
        for job, watch in list(self._watches.items()):
            if job not in running:
                watch.doubt(message.get_header(CellMessageHeaderKeys.TOKEN))

    def _run(self) -> None:
        next_look = 0.0
        while not self._stopping.wait(_TICK_SECONDS):
            try:
                if time.monotonic() > next_look:
                    next_look = time.monotonic() + _SCHEDULING_SECONDS
                    with self._engine.new_context() as fl_ctx:
                        keep_waiting(self._engine.get_component(SystemComponents.JOB_MANAGER), fl_ctx)
                for job, watch in list(self._watches.items()):
                    if job in self._engine.run_processes:
                        watch.tick()
                    else:
                        del self._watches[job]
            except Exception:
                log.exception("The server could not look after its jobs just now.")
                self._stopping.wait(_SCHEDULING_SECONDS)


def keep_waiting(jobs: Any, fl_ctx: FLContext) -> None:
    """Forget the older tries to start each waiting job. NVFlare doubles the pause after each, and stops at ten."""
    count, history = JobMetaKey.SCHEDULE_COUNT.value, JobMetaKey.SCHEDULE_HISTORY.value
    for job in jobs.get_jobs_to_schedule(fl_ctx):
        if job.meta.get(count, 0) > _TRIES_KEPT:
            jobs.update_meta(job.job_id, {count: _TRIES_KEPT, history: job.meta[history][-_TRIES_KEPT:]}, fl_ctx)
