"""The coordinator's NVFlare component."""

import logging
import shutil
from contextlib import closing
from pathlib import Path

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.signal import Signal
from nvflare.widgets.info_collector import InfoCollector

from octfl.common.errors import InputError, OctflError
from octfl.common.progress import log
from octfl.common.startup import importing
from octfl.flare.gpus import device_for
from octfl.flare.names import COORDINATOR_FILE, FAILURE_FILE, PROGRESS_GROUP, RESULT_FOLDER
from octfl.flare.roster import Progress, Resumption, is_supervised
from octfl.storage.files import write_json
from octfl.storage.versions import Version

with importing():
    from octfl.federation.config import CoordinatorConfig
    from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
    from octfl.federation.settings import Settings
    from octfl.flare.jobs import read_job
    from octfl.flare.link import FlareLink, SupervisedLink
    from octfl.methods import find_method
    from octfl.runs.runner import RUN_LOG, finish_run

_PROGRESS_LINES = 50


def open_run(runs: Path, job: str, method: str, settings: Settings, resumed: Resumption | None) -> Path:
    """The folder of a job's run. The run begins only if neither this job nor the one that it resumes began it."""
    run = settings.resume_from or job
    if not (runs / run / CHECKPOINT).exists():
        died_early = resumed and resumed.first_job == run and resumed.progress.round == 0
        if run != job and not died_early:
            raise InputError(f"The server has no run {run}. Set 'resume_from' to an earlier job's id.")
        Checkpoint.begin(runs / run, run, method, settings)
    if not (runs / job).exists():
        (runs / job).symlink_to(run)  # so that a later job may name this one too
    return runs / job


class Coordinator(Controller):
    """The NVFlare workflow. The run's folder outlives the job, and is copied to where `download_job` looks."""

    def __init__(self) -> None:
        super().__init__(task_check_period=0.1)
        self._folder: Path | None = None

    def start_controller(self, fl_ctx: FLContext) -> None:
        log.setLevel(logging.INFO)

    def stop_controller(self, fl_ctx: FLContext) -> None:
        """Do nothing, since everything is on disk by now."""

    def process_result_of_unknown_task(self, *_: object, **__: object) -> None:
        """Drop a reply that comes after its deadline."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Answer the admin command `show_stats` with the run's latest progress."""
        if event_type == InfoCollector.EVENT_TYPE_GET_STATS and self._folder and (self._folder / RUN_LOG).exists():
            lines = (self._folder / RUN_LOG).read_text(encoding="utf-8").splitlines()[-_PROGRESS_LINES:]
            fl_ctx.get_prop(InfoCollector.CTX_KEY_STATS_COLLECTOR).add_info(PROGRESS_GROUP, {"progress": lines})

    def _run(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        workspace, job = fl_ctx.get_workspace(), fl_ctx.get_job_id()
        config = CoordinatorConfig.read(Path(workspace.get_site_config_dir(), COORDINATOR_FILE))
        method, settings = read_job(Path(fl_ctx.get_prop(FLContextKey.APP_ROOT)))
        settings = settings.model_copy(update={"device": device_for(settings.device, reserved=settings.gpus > 0)})
        resumed = Resumption.of(fl_ctx.get_prop(FLContextKey.JOB_META) or {})
        self._folder = open_run(config.runs, job, method, settings, resumed)
        if not is_supervised(own := Path(workspace.get_run_dir(job))):
            finish_run(self._folder, method, settings, FlareLink(self, fl_ctx, abort_signal), config, "nvflare")
            return
        earlier = resumed.progress if resumed else Progress()
        rounds = settings.rounds if find_method(method).trains else 0
        known = {"run": Checkpoint.load(self._folder).run, "round": min(earlier.round, rounds), "rounds": rounds}
        progress = earlier.model_copy(update=known)
        with closing(SupervisedLink(self, fl_ctx, abort_signal, own, progress)) as link:
            finish_run(self._folder, method, settings, link, config, "nvflare")

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        result = Path(fl_ctx.get_workspace().get_result_root(fl_ctx.get_job_id()), RESULT_FOLDER)
        failure = None
        try:
            self._run(abort_signal, fl_ctx)
        except Exception as error:
            expected = isinstance(error, OctflError | OSError)
            failure = str(error) if expected else f"The coordinator met an unexpected error: {error!r}."
            self.logger.error(failure, exc_info=not expected)
            write_json(
                result / FAILURE_FILE, {"message": failure, "bad_input": isinstance(error, InputError)}, Version.FAILURE
            )
        if self._folder:
            stale = ["summary.json", "model"] if failure else []
            shutil.copytree(
                self._folder,
                result,
                ignore=shutil.ignore_patterns(".*", "sites", CHECKPOINT, *stale),
                dirs_exist_ok=True,
            )
        if failure and not abort_signal.triggered:
            self.system_panic(failure, fl_ctx)
