"""The `nvflare` engine's exchange: one task for each site, under our own deadline."""

import math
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
from octfl.federation.server.attendance import DISCONNECTED, RESTARTED
from octfl.federation.server.exchange import Federation
from octfl.flare.names import PAYLOAD, TASK
from octfl.flare.roster import Progress, Standing, read_standings, write_progress

_PICK_UP_SECONDS = 180
"""The time that a site has to fetch its task. A live one asks for work several times a second."""
_LOOK_SECONDS = 0.25


class FlareLink:
    """The link to the sites over NVFlare's tasks.

    NVFlare's own task timeouts are not used: one that follows a resent task kills its monitor thread.
    """

    def __init__(self, controller: Controller, fl_ctx: FLContext, abort_signal: Signal) -> None:
        self._controller, self._fl_ctx, self._abort_signal = controller, fl_ctx, abort_signal
        self._pending: dict[str, Task] = {}

    def sites(self) -> list[str]:
        """The sites that the job was deployed to."""
        return [client.name for client in self._fl_ctx.get_engine().get_clients()]

    def _reachable(self, site: str) -> bool:
        return site in self.sites() and not self._controller.get_client_disconnect_time(site)

    def _pause(self) -> None:
        if self._abort_signal.triggered:
            raise Aborted("The job was stopped, by an admin or by NVFlare.")
        time.sleep(0.01)

    def _awaited(self, site: str, task: Task, waited: float, deadline: float) -> bool:
        limit = deadline if task.client_tasks else min(deadline, _PICK_UP_SECONDS)
        return task.completion_status is None and self._reachable(site) and waited < limit

    def _release(self, site: str, *, answered: bool) -> None:
        task = self._pending.pop(site)
        if not answered:  # at once, or NVFlare would hand the task to the site's next process
            self._controller.cancel_task(task)
        # NVFlare's tasks refer to themselves, so their messages would linger until a full collection.
        task.data = Shareable()

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""
        answers: dict[str, bytes] = {}

        def receive(client_task: ClientTask, fl_ctx: FLContext) -> None:
            payload = client_task.result.pop(PAYLOAD, None)
            answers[client_task.client.name] = (
                bytes(payload) if isinstance(payload, bytes | bytearray | memoryview) else b""
            )

        began = time.monotonic()
        try:
            for site in filter(self._reachable, sorted(messages)):
                task = self._pending[site] = Task(
                    TASK, Shareable({PAYLOAD: messages[site]}), result_received_cb=receive
                )
                self._controller.broadcast(task, self._fl_ctx, targets=[site], min_responses=1)
            while True:
                self._pause()
                for site, task in list(self._pending.items()):
                    if site in answers or not self._awaited(site, task, time.monotonic() - began, deadline):
                        self._release(site, answered=site in answers)
                if not self._pending:
                    return dict(answers)
        finally:
            for site in list(self._pending):
                self._release(site, answered=site in answers)


class SupervisedLink(FlareLink):
    """The link on a real server, which says where each site stands and starts the job again at one that returns.

    Attributes:
        progress: What the server was last told of the run.
    """

    def __init__(
        self, controller: Controller, fl_ctx: FLContext, abort_signal: Signal, folder: Path, progress: Progress
    ) -> None:
        super().__init__(controller, fl_ctx, abort_signal)
        controller.communicator._dead_client_grace = math.inf  # else NVFlare would end the job when too few are left
        self._folder, self.progress = folder, progress
        self._standings: dict[str, Standing] = {}
        self._admitted: dict[str, int] = {}
        self._federation: Federation | None = None
        self._looked = 0.0
        write_progress(folder, progress)

    def sites(self) -> list[str]:
        """The sites that were connected as the run began, in this job or the one that it resumes."""
        self._wait(lambda: bool(self._standings), _PICK_UP_SECONDS)
        return self.progress.sites or sorted(self._standings)

    def _tell(self, **changes: object) -> None:
        if (progress := self.progress.model_copy(update=changes)) != self.progress:
            write_progress(self._folder, progress)
            self.progress = progress

    def _look(self) -> None:
        if (standings := read_standings(self._folder)) != self._standings:
            self._fl_ctx.get_engine().sync_clients_from_main_process()  # a restarted site has a new login
            self._standings = standings
        absent = {site: why for site in self.progress.sites if (why := self._why_out(site))}
        self._tell(
            waiting_for=sorted(self._pending),
            disconnected=[site for site, why in absent.items() if why == DISCONNECTED],
            missing=(self._federation.missing if self._federation else {}) | absent,
        )
        self._looked = time.monotonic()

    def _pause(self) -> None:
        super()._pause()
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self._look()

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        give_up = time.monotonic() + seconds
        self._look()
        while not done() and time.monotonic() < give_up:
            self._pause()

    def _reachable(self, site: str) -> bool:
        standing = self._standings.get(site)
        return bool(
            standing and standing.process == self._admitted.get(site) and (standing.expected or not standing.why)
        )

    def _is_there(self, site: str) -> bool:
        return site in self._standings and not self._standings[site].why

    def absence(self, site: str) -> str | None:
        """Why the site cannot answer in this round, if that is known."""
        if (standing := self._standings.get(site)) is None:
            return DISCONNECTED
        return standing.why or (RESTARTED if standing.process != self._admitted.get(site) else None)

    def _why_out(self, site: str) -> str | None:
        """A site's absence, except that during the roll call a new process is in time."""
        return self.absence(site) if self._federation or not self._is_there(site) else None

    def roll_call(self, federation: Federation, sites: list[str], missed: Mapping[str, str]) -> list[str]:
        """Begin a round with those of `sites` that are there or arriving. Returns those that have a new process."""
        self._federation = None
        left_out = self.progress.left_out | {site: why for site, why in missed.items() if site not in sites}
        before = {site: why for site, why in missed.items() if site in sites}
        self._tell(round=federation.round, sites=sites, missed_before=before, left_out=left_out, begun=True)
        self._wait(
            lambda: all(s in self._standings and not self._standings[s].expected for s in sites), _PICK_UP_SECONDS
        )
        there = {site: self._standings[site].process for site in filter(self._is_there, sites)}
        arrived = [site for site, process in there.items() if process != self._admitted.get(site)]
        if federation.round and self._admitted:
            for site in arrived:
                log.info("%s is back for round %d", site, federation.round)
        self._admitted |= there
        self._federation = federation
        return arrived

    def await_return(self, sites: Collection[str], seconds: float) -> None:
        """Wait until one of `sites` can take part again, for at most `seconds`."""
        self._wait(lambda: any(map(self._is_there, sites)), seconds)

    def close(self) -> None:
        """Tell the server that no site is needed any more."""
        self._tell(waiting_for=[], ended=True, missing=dict(self._federation.missing) if self._federation else {})
