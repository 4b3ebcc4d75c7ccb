"""The coordinator's NVFlare component."""

import logging
import secrets
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.signal import Signal
from nvflare.widgets.info_collector import InfoCollector

from octfl.common.errors import InputError, OctflError
from octfl.common.progress import log
from octfl.common.startup import exit_without_collecting, importing
from octfl.federation.config import CoordinatorConfig
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.federation.settings import RunSettings
from octfl.flare.gpus import device_for
from octfl.flare.internals import simulator_processes
from octfl.flare.job_state import Progress, Resumption, is_supervised
from octfl.flare.jobs import read_job
from octfl.flare.link import FlareLink, SupervisedLink
from octfl.flare.long_polling import TaskNotices
from octfl.flare.names import COORDINATOR_FILE, PROGRESS_GROUP, RESULT_FOLDER, SIMULATED_SITES
from octfl.flare.outcome import store_failure
from octfl.flare.volumes import require_lasting
from octfl.storage.files import write_json
from octfl.storage.versions import Version

if TYPE_CHECKING:
    from octfl.reporting.summary import Summary

_SIMULATOR_JOB = "simulate_job"  # the id of every job in NVFlare's simulator
_PROGRESS_LINES = 50


def open_run(runs: Path, job_id: str, method: str, settings: RunSettings, resumption: Resumption | None) -> Path:
    """Return the folder of a job's run, and create the run unless this job or an earlier one has done so."""
    run_id = settings.resume_from or job_id
    if not (runs / run_id / CHECKPOINT).exists():
        died_before_training = resumption and resumption.first_job == run_id and resumption.progress.round == 0
        if run_id != job_id and not died_before_training:
            raise InputError(f"The server has no run {run_id}. Set 'resume_from' to an earlier job's id.")
        Checkpoint.begin(runs / run_id, run_id, method, settings)
    if not (runs / job_id).exists():
        (runs / job_id).symlink_to(run_id)  # so that a later job's 'resume_from' may name this job too
    return runs / job_id


def _initial_progress(run_folder: Path, settings: RunSettings, resumption: Resumption | None) -> Progress:
    progress = resumption.progress.model_copy() if resumption else Progress()
    progress.run = Checkpoint.load(run_folder).run
    progress.rounds = settings.planned_rounds
    progress.round = min(progress.round, progress.rounds)
    return progress


def _publish(config: CoordinatorConfig, run_folder: Path, summary: "Summary") -> None:
    """Write the summary and report, or hand the summary to the simulation that started this process."""
    from octfl.runs.folder import publish_summary

    if config.summary_to is None:
        publish_summary(run_folder, summary)
    else:
        write_json(config.summary_to, summary.as_json(), Version.SUMMARY)


def _check_simulator(local: Path, fl_ctx: FLContext) -> None:
    """Refuse a simulation with sites that have no data, or in which a site's process would not last the run."""
    engine = fl_ctx.get_engine()
    sites = [client.name for client in engine.get_clients()]
    prepared = sorted(path.stem for path in (local / SIMULATED_SITES).glob("*.yaml"))
    if not set(sites) <= set(prepared):
        raise InputError(f"The workspace has data only for its own sites. Give the simulator -c {','.join(prepared)}.")
    if simulator_processes(engine) < len(sites):
        raise InputError(
            f"With fewer threads than sites, the simulator restarts a site for every task. Give it -t {len(sites)}, "
            f"or SimEnv num_threads={len(sites)}."
        )


def _read_config(local: Path) -> CoordinatorConfig:
    if not (local / COORDINATOR_FILE).exists():
        raise InputError(f"The server has no {COORDINATOR_FILE}. Run 'octfl server init' or 'octfl simulator init'.")
    return CoordinatorConfig.read(local / COORDINATOR_FILE)


class Coordinator(Controller):
    """The NVFlare workflow. The run's folder outlives the job, and is copied to where `download_job` looks."""

    def __init__(self) -> None:
        super().__init__(task_check_period=0.1)
        self._folder: Path | None = None
        self._run_log: Path | None = None
        self._notices = TaskNotices()

    def start_controller(self, fl_ctx: FLContext) -> None:
        log.setLevel(logging.INFO)
        exit_without_collecting()
        self._notices.serve(fl_ctx)

    def stop_controller(self, fl_ctx: FLContext) -> None:
        self._notices.close()

    def process_result_of_unknown_task(self, *_: object, **__: object) -> None:
        """Drop a reply that comes after its deadline."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """Answer the admin command `show_stats` with the run's latest progress."""
        if event_type != InfoCollector.EVENT_TYPE_GET_STATS or self._run_log is None:
            return
        if self._run_log.exists():
            lines = self._run_log.read_text(encoding="utf-8").splitlines()[-_PROGRESS_LINES:]
            fl_ctx.get_prop(InfoCollector.CTX_KEY_STATS_COLLECTOR).add_info(PROGRESS_GROUP, {"progress": lines})

    def _run(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        workspace = fl_ctx.get_workspace()
        job_id = fl_ctx.get_job_id()
        local = Path(workspace.get_site_config_dir())
        config = _read_config(local)
        job_folder = Path(workspace.get_run_dir(job_id))
        if job_id == _SIMULATOR_JOB:
            _check_simulator(local, fl_ctx)
            job_id = f"simulation-{secrets.token_hex(4)}"
        else:
            require_lasting(config.runs, "runs", local.parent)
        with importing():  # PyTorch loads only now, while the sites are starting too
            from octfl.runs.runner import RUN_LOG, finish_run

        method, settings = read_job(Path(fl_ctx.get_prop(FLContextKey.APP_ROOT)))
        settings = settings.model_copy(update={"device": device_for(settings.device, reserved=settings.gpus > 0)})
        resumption = Resumption.from_meta(fl_ctx.get_prop(FLContextKey.JOB_META) or {})
        self._folder = open_run(config.runs, job_id, method, settings, resumption)
        self._run_log = self._folder / RUN_LOG
        with ExitStack() as stack:
            link: FlareLink
            if is_supervised(job_folder):
                progress = _initial_progress(self._folder, settings, resumption)
                link = SupervisedLink(self, self._notices, fl_ctx, abort_signal, job_folder, progress)
                stack.callback(link.close)
            else:
                link = FlareLink(self, self._notices, fl_ctx, abort_signal)
            finish_run(self._folder, method, settings, link, config, "nvflare", partial(_publish, config))

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        """Do the run, and copy its results, or its failure and partial results, to the job's result folder."""
        results = Path(fl_ctx.get_workspace().get_result_root(fl_ctx.get_job_id()), RESULT_FOLDER)
        not_copied = [".*", "sites", CHECKPOINT]
        failure = None
        try:
            self._run(abort_signal, fl_ctx)
        except Exception as error:
            expected = isinstance(error, OctflError | OSError)
            failure = str(error) if expected else f"The coordinator met an unexpected error: {error!r}."
            self.logger.error(failure, exc_info=not expected)
            store_failure(results, failure, bad_input=isinstance(error, InputError))
            not_copied += ["summary.json", "model"]  # these would be from an earlier, shorter job of the run
        if self._folder:
            shutil.copytree(self._folder, results, ignore=shutil.ignore_patterns(*not_copied), dirs_exist_ok=True)
        if failure and not abort_signal.triggered:
            self.system_panic(failure, fl_ctx)
