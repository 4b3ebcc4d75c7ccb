"""Long polling for tasks. Before a site asks for one, the server holds a request of its own until there is one.

NVFlare's sites would otherwise sleep between requests: for half a second in its simulator, whatever the job says.
"""

import threading

from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import SERVER_SITE_NAME
from nvflare.apis.shareable import Shareable, make_reply

_TOPIC = "octfl.wait_for_task"
_HOLD_SECONDS = 3
_TIMEOUT_SECONDS = _HOLD_SECONDS + 2


class TaskNotices:
    """The server's record of the sites for which a task is waiting."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sites: set[str] = set()
        self._closed = False

    def serve(self, fl_ctx: FLContext) -> None:
        """Begin to answer the sites' `wait_for_task`."""
        fl_ctx.get_engine().register_aux_message_handler(_TOPIC, self._hold)

    def post(self, site: str) -> None:
        """Tell a site that it has a task."""
        with self._changed:
            self._sites.add(site)
            self._changed.notify_all()

    def remove(self, site: str) -> None:
        """Record that a site's task is answered or cancelled."""
        with self._changed:
            self._sites.discard(site)

    def close(self) -> None:
        """Hold no site from now on."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _hold(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        site = fl_ctx.get_peer_context().get_identity_name()
        with self._changed:
            self._changed.wait_for(lambda: self._closed or site in self._sites, _HOLD_SECONDS)
        return make_reply(ReturnCode.OK)


def wait_for_task(fl_ctx: FLContext) -> None:
    """Return once the server has a task for this site, or after a few seconds."""
    engine = fl_ctx.get_engine()
    engine.send_aux_request([SERVER_SITE_NAME], _TOPIC, Shareable(), _TIMEOUT_SECONDS, fl_ctx, optional=True)
