"""The part of octfl in the NVFlare server's own process: it ends dead jobs, and monitors queued and running ones."""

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

from octfl.common.progress import log
from octfl.flare.internals import store_workspace, watch_sites
from octfl.flare.job_state import is_supervised, write_site_statuses
from octfl.flare.names import JOB_SETTINGS
from octfl.flare.rejoining import JobMonitor
from octfl.flare.volumes import KUBERNETES, container_runtime

_TICK_SECONDS = 0.5
_RECONNECT_SECONDS = 45  # after the server starts; a site tries every 10 s, and then sends a heartbeat every 10 s
_QUEUE_CHECK_SECONDS = 5
_SCHEDULING_ATTEMPTS_KEPT = 2  # NVFlare then tries again 20 s later
_MAX_WORKERS = 16


class Supervisor:
    """Handles the server's events. It stays idle in any other process, where those events never fire."""

    def __init__(self) -> None:
        self._engine: Any = None
        self._monitors: dict[str, JobMonitor] = {}
        self._stopping = threading.Event()
        self._workers = ThreadPoolExecutor(_MAX_WORKERS, thread_name_prefix="octfl-rejoin")
        self._reconnect_deadline = 0.0

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Act on one of NVFlare's events."""
        if event_type == EventType.SYSTEM_START:
            self._start(fl_ctx)
        elif event_type == EventType.SYSTEM_END:
            self._stopping.set()
        elif event_type == EventType.JOB_DEPLOYED:
            self._mark_supervised(fl_ctx.get_prop(FLContextKey.JOB_RUN_NUMBER))
        elif event_type == EventType.JOB_STARTED:
            self._start_monitor(get_event_job_id(fl_ctx))

    def _job_folder(self, job_id: str) -> Path:
        return Path(self._engine.get_workspace().get_run_dir(job_id))

    def _mark_supervised(self, job_id: str) -> None:
        workspace = self._engine.get_workspace()
        is_octfl_job = Path(workspace.get_app_dir(job_id), "config", JOB_SETTINGS).exists()
        # A pod gets a copy of the job's folder, so its coordinator would wait in vain for news of the sites.
        shares_folder = container_runtime(Path(workspace.get_root_dir())) != KUBERNETES
        if is_octfl_job and shares_folder:
            write_site_statuses(self._job_folder(job_id), {})

    def _start_monitor(self, job_id: str) -> None:
        folder = self._job_folder(job_id)
        if is_supervised(folder):
            self._monitors[job_id] = JobMonitor(self._engine, job_id, folder, self._workers, self._reconnect_deadline)

    def _start(self, fl_ctx: FLContext) -> None:
        self._engine = fl_ctx.get_engine()
        self._reconnect_deadline = time.monotonic() + _RECONNECT_SECONDS
        watch_sites(self._engine, self._on_site_message)
        threading.Thread(target=self._run, name="octfl-supervisor", daemon=True).start()
        self._abandon_dead_jobs(fl_ctx)

    def _abandon_dead_jobs(self, fl_ctx: FLContext) -> None:
        """End the jobs that were running when the server last stopped, and store their logs as for any other job."""
        job_manager = self._engine.get_component(SystemComponents.JOB_MANAGER)
        for job in job_manager.get_jobs_by_status([RunStatus.RUNNING, RunStatus.DISPATCHED], fl_ctx):
            job_manager.set_status(job.job_id, RunStatus.ABANDONED, fl_ctx)
            store_workspace(job.job_id, fl_ctx)

    def _on_site_message(self, token: str, listed_jobs: list[str]) -> None:
        """Have the site asked about each job that its message does not list.

        A heartbeat lists the site's running jobs, and the report of a job's end lists none. Either may be out of date.
        """
        for job_id, monitor in list(self._monitors.items()):
            if job_id not in listed_jobs:
                monitor.schedule_check(token)

    def _tick_monitors(self) -> None:
        for job_id, monitor in list(self._monitors.items()):
            if monitor.job.has_process():
                monitor.tick()
            else:
                del self._monitors[job_id]

    def _run(self) -> None:
        next_queue_check = 0.0
        while not self._stopping.wait(_TICK_SECONDS):
            try:
                if time.monotonic() > next_queue_check:
                    next_queue_check = time.monotonic() + _QUEUE_CHECK_SECONDS
                    with self._engine.new_context() as fl_ctx:
                        keep_jobs_queued(self._engine.get_component(SystemComponents.JOB_MANAGER), fl_ctx)
                self._tick_monitors()
            except Exception:
                log.exception("Monitoring the server's jobs failed, and will be retried.")
                self._stopping.wait(_QUEUE_CHECK_SECONDS)


def keep_jobs_queued(job_manager: Any, fl_ctx: FLContext) -> None:
    """Trim each queued job's scheduling history. NVFlare doubles its pause after each attempt, and stops at ten."""
    count_key = JobMetaKey.SCHEDULE_COUNT.value
    history_key = JobMetaKey.SCHEDULE_HISTORY.value
    for job in job_manager.get_jobs_to_schedule(fl_ctx):
        if job.meta.get(count_key, 0) > _SCHEDULING_ATTEMPTS_KEPT:
            history = job.meta[history_key][-_SCHEDULING_ATTEMPTS_KEPT:]
            job_manager.update_meta(job.job_id, {count_key: _SCHEDULING_ATTEMPTS_KEPT, history_key: history}, fl_ctx)
