"""The `nvflare` engine's exchange: one task for each site, under our own deadline."""

import time
from collections.abc import Mapping

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from octfl.errors import RunError
from octfl.flare.names import PAYLOAD, TASK

_PICK_UP_SECONDS = 180
"""The time that a site has to fetch its task. A live one asks for work several times a second."""


class FlareLink:
    """The link to the sites over NVFlare's tasks.

    NVFlare's own task timeouts are not used: one that follows a resent task kills its monitor thread.
    """

    def __init__(self, controller: Controller, fl_ctx: FLContext, abort_signal: Signal) -> None:
        self._controller, self._fl_ctx, self._abort_signal = controller, fl_ctx, abort_signal

    def sites(self) -> list[str]:
        """The sites that the job was deployed to."""
        return [client.name for client in self._fl_ctx.get_engine().get_clients()]

    def _awaited(self, site: str, task: Task, waited: float, deadline: float) -> bool:
        gone = task.completion_status is not None or self._controller.get_client_disconnect_time(site)
        return not gone and waited < (deadline if task.client_tasks else min(deadline, _PICK_UP_SECONDS))

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""
        answers: dict[str, bytes] = {}

        def receive(client_task: ClientTask, fl_ctx: FLContext) -> None:
            payload = client_task.result.pop(PAYLOAD, None)
            answers[client_task.client.name] = (
                bytes(payload) if isinstance(payload, bytes | bytearray | memoryview) else b""
            )

        tasks = {
            site: Task(TASK, Shareable({PAYLOAD: messages[site]}), result_received_cb=receive)
            for site in sorted(messages.keys() & set(self.sites()))
        }
        began = time.monotonic()
        try:
            for site, task in tasks.items():
                self._controller.broadcast(task, self._fl_ctx, targets=[site], min_responses=1)
            while any(
                s not in answers and self._awaited(s, t, time.monotonic() - began, deadline) for s, t in tasks.items()
            ):
                if self._abort_signal.triggered:
                    break
                time.sleep(0.01)
            if self._abort_signal.triggered:
                raise RunError("The job was stopped, by an admin or because a site's job process died.")
            return dict(answers)
        finally:
            for site, task in tasks.items():
                if site not in answers:
                    self._controller.cancel_task(task)
                # NVFlare's tasks refer to themselves, so their messages would linger until a full collection.
                task.data = Shareable()
