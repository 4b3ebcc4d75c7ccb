"""The `nvflare` engine's link to the sites: one NVFlare task for each site, under octfl's own deadline."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from octfl.common.aborting import Aborted
from octfl.common.progress import log
from octfl.federation.server.link import DISCONNECTED, RESTARTED
from octfl.federation.server.roster import Roster
from octfl.flare.internals import never_end_for_lost_sites
from octfl.flare.job_state import Progress, SiteStatus, read_site_statuses, write_progress
from octfl.flare.long_polling import TaskNotices
from octfl.flare.names import PAYLOAD, TASK

_PICK_UP_SECONDS = 180  # the time that a site has to fetch its task; a live one asks several times a second
_POLL_SECONDS = 0.005
_REFRESH_SECONDS = 0.25


class FlareLink:
    """The link to the sites over NVFlare's tasks.

    NVFlare's own task timeouts are not used: a timeout after a resent task kills its monitor thread.
    """

    def __init__(self, controller: Controller, notices: TaskNotices, fl_ctx: FLContext, abort_signal: Signal) -> None:
        self._notices = notices
        self._controller = controller
        self._fl_ctx = fl_ctx
        self._abort_signal = abort_signal
        self._pending: dict[str, Task] = {}

    def sites(self) -> list[str]:
        """The sites that the job was deployed to."""
        return [client.name for client in self._fl_ctx.get_engine().get_clients()]

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""
        answers: dict[str, bytes] = {}

        def receive(client_task: ClientTask, fl_ctx: FLContext) -> None:
            self._notices.remove(client_task.client.name)
            payload = client_task.result.pop(PAYLOAD, None)
            is_binary = isinstance(payload, bytes | bytearray | memoryview)
            answers[client_task.client.name] = bytes(payload) if is_binary else b""

        start = time.monotonic()
        try:
            for site in sorted(messages):
                if self._is_reachable(site):
                    task = Task(TASK, Shareable({PAYLOAD: messages[site]}), result_received_cb=receive)
                    self._pending[site] = task
                    self._controller.broadcast(task, self._fl_ctx, targets=[site], min_responses=1)
                    self._notices.post(site)
            while True:
                self._pause()
                elapsed = time.monotonic() - start
                for site in list(self._pending):
                    if site in answers or not self._may_still_answer(site, elapsed, deadline):
                        self._end_task(site, answered=site in answers)
                if not self._pending:
                    return dict(answers)  # a copy, since a late answer may yet arrive
        finally:
            for site in list(self._pending):
                self._end_task(site, answered=site in answers)

    def _is_reachable(self, site: str) -> bool:
        return site in self.sites() and not self._controller.get_client_disconnect_time(site)

    def _pause(self) -> None:
        if self._abort_signal.triggered:
            raise Aborted("The job was stopped, by an admin or by NVFlare.")
        time.sleep(_POLL_SECONDS)

    def _may_still_answer(self, site: str, elapsed: float, deadline: float) -> bool:
        task = self._pending[site]
        was_fetched = bool(task.client_tasks)
        limit = deadline if was_fetched else min(deadline, _PICK_UP_SECONDS)
        return task.completion_status is None and self._is_reachable(site) and elapsed < limit

    def _end_task(self, site: str, *, answered: bool) -> None:
        task = self._pending.pop(site)
        if not answered:  # cancel at once, or NVFlare would hand the task to the site's next process
            self._controller.cancel_task(task)
            self._notices.remove(site)
        # NVFlare's tasks hold reference cycles, so their messages would stay in memory until a full collection.
        task.data = Shareable()


class SupervisedLink(FlareLink):
    """The link on a real server. It knows why a site is absent, and admits a restarted site at the next round.

    It reads the sites' statuses from the server's `Supervisor`, and publishes the run's progress in return.
    """

    def __init__(
        self,
        controller: Controller,
        notices: TaskNotices,
        fl_ctx: FLContext,
        abort_signal: Signal,
        job_folder: Path,
        progress: Progress,
    ) -> None:
        super().__init__(controller, notices, fl_ctx, abort_signal)
        never_end_for_lost_sites(controller)
        self._job_folder = job_folder
        self._progress = progress
        self._statuses: dict[str, SiteStatus] = {}
        self._admitted_process: dict[str, int] = {}
        self._roster: Roster | None = None  # None during a roll call
        self._refreshed_at = 0.0
        write_progress(job_folder, progress)

    def sites(self) -> list[str]:
        """The sites that were connected when the run began, in this job or the one that it resumes."""
        self._wait_until(lambda: bool(self._statuses), _PICK_UP_SECONDS)
        return self._progress.sites or sorted(self._statuses)

    def absence(self, site: str) -> str | None:
        """Why the site cannot answer in this round, if that is known."""
        status = self._statuses.get(site)
        if status is None:
            return DISCONNECTED
        if status.absence:
            return status.absence
        return None if self._is_admitted(site) else RESTARTED

    def roll_call(self, roster: Roster, sites: list[str], missed: Mapping[str, str]) -> list[str]:
        """Begin a round with those of `sites` that are present or arriving. Returns those that have a new process."""
        self._roster = None
        self._publish(
            round=roster.round,
            sites=sites,
            missed_before={site: why for site, why in missed.items() if site in sites},
            left_out=self._progress.left_out | {site: why for site, why in missed.items() if site not in sites},
            begun=True,
        )
        self._wait_until(lambda: not any(self._is_arriving(site) for site in sites), _PICK_UP_SECONDS)
        arrived = [site for site in sites if self._is_present(site) and not self._is_admitted(site)]
        if roster.round and self._admitted_process:
            for site in arrived:
                log.info("%s is back for round %d", site, roster.round)
        self._admitted_process |= {site: self._statuses[site].process for site in arrived}
        self._roster = roster
        return arrived

    def await_return(self, sites: Collection[str], seconds: float) -> None:
        """Wait until one of `sites` can take part again, for at most `seconds`."""
        self._wait_until(lambda: any(self._is_present(site) for site in sites), seconds)

    def close(self) -> None:
        """Tell the server that the run needs no site any more."""
        self._publish(waiting_for=[], ended=True, missing=self._missing_from_round())

    def _is_present(self, site: str) -> bool:
        return site in self._statuses and not self._statuses[site].absence

    def _is_arriving(self, site: str) -> bool:
        return site not in self._statuses or self._statuses[site].transient

    def _is_admitted(self, site: str) -> bool:
        """Whether the site's current job process is the one that the last roll call admitted."""
        return site in self._statuses and self._statuses[site].process == self._admitted_process.get(site)

    def _is_reachable(self, site: str) -> bool:
        return self._is_admitted(site) and (self._is_present(site) or self._is_arriving(site))

    def _missing_from_round(self) -> dict[str, str]:
        return dict(self._roster.missing) if self._roster else {}

    def _publish(self, **changes: object) -> None:
        progress = self._progress.model_copy(update=changes)
        if progress != self._progress:
            write_progress(self._job_folder, progress)
            self._progress = progress

    def _refresh(self) -> None:
        """Read the sites' statuses, and publish which sites are working or absent."""
        statuses = read_site_statuses(self._job_folder)
        if statuses != self._statuses:
            self._fl_ctx.get_engine().sync_clients_from_main_process()  # a restarted site has a new login
            self._statuses = statuses
        absent = {}
        for site in self._progress.sites:
            reason = self.absence(site)
            about_to_be_admitted = self._roster is None and self._is_present(site)
            if reason and not about_to_be_admitted:
                absent[site] = reason
        self._publish(
            waiting_for=sorted(self._pending),
            disconnected=[site for site, reason in absent.items() if reason == DISCONNECTED],
            missing=self._missing_from_round() | absent,
        )
        self._refreshed_at = time.monotonic()

    def _pause(self) -> None:
        super()._pause()
        if time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._refresh()

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._refresh()
        while not condition() and time.monotonic() < deadline:
            self._pause()
