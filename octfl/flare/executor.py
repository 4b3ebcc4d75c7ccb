"""The site's NVFlare component."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.apis.signal import Signal

from octfl.common.aborting import aborted_by
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.startup import exit_without_collecting, importing
from octfl.federation.protocol.messages import Refusal, Response
from octfl.federation.protocol.records import encode
from octfl.flare.filters import FILTER_REMEDY, job_has_filters
from octfl.flare.gpus import device_for, reserves_gpu, restore_visible_gpus
from octfl.flare.long_polling import wait_for_task
from octfl.flare.names import PAYLOAD, SIMULATED_SITES, SITE_FILE
from octfl.flare.volumes import require_lasting

if TYPE_CHECKING:
    from octfl.federation.client.runtime import SiteRuntime


def _load_libraries() -> None:
    """Import PyTorch while the coordinator does. If that fails, the first task reports it."""
    with suppress(Exception), importing():
        import_module("octfl.federation.client.runtime")


def _start_runtime(local: Path, site: str, meta: dict[str, Any]) -> "SiteRuntime":
    simulated_file = local / SIMULATED_SITES / f"{site}.yaml"
    simulated = simulated_file.exists()
    reserved = reserves_gpu(meta, site)
    if not reserved and not simulated:
        restore_visible_gpus()
    with importing():  # imported late, since defining a job needs no PyTorch
        from threadpoolctl import threadpool_limits

        from octfl.federation.client.runtime import SiteRuntime
        from octfl.federation.config import SiteConfig
        from octfl.methods import find_method

    threadpool_limits(1, "blas")  # as under the local engine
    config = SiteConfig.read(simulated_file if simulated else local / SITE_FILE)
    if not simulated:
        require_lasting(config.state, "state", local.parent)
    config = config.model_copy(update={"device": device_for(config.device, reserved=reserved)})
    return SiteRuntime(site, config, find_method, kit=None if simulated else local.parent / "startup")


class SiteExecutor(Executor):
    """The executor that hands each task to the site's runtime.

    It never raises and never calls NVFlare's `log_error`: either would end the job for every site, and would
    let an admin fetch the error's text.
    """

    def __init__(self) -> None:
        super().__init__()
        self._runtime: SiteRuntime | None = None

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            exit_without_collecting()
        elif event_type == EventType.BEFORE_PULL_TASK:
            _load_libraries()
            wait_for_task(fl_ctx)

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        if job_has_filters(fl_ctx):
            refusal = Refusal("filters", FILTER_REMEDY)
            log.warning("The site cannot take part: %s", refusal)
            return Shareable({PAYLOAD: encode(refusal.response)})
        try:
            if self._runtime is None:
                local = Path(fl_ctx.get_workspace().get_site_config_dir())
                meta = fl_ctx.get_prop(FLContextKey.JOB_META) or {}
                self._runtime = _start_runtime(local, fl_ctx.get_identity_name(), meta)
        except Exception as error:
            log.warning("The site cannot take part: %s", error, exc_info=not isinstance(error, InputError))
            return Shareable({PAYLOAD: encode(Response(failure="setup"))})
        request = bytes(shareable.get(PAYLOAD, b""))
        with aborted_by(lambda: abort_signal.triggered):
            return Shareable({PAYLOAD: self._runtime.handle(request)})
