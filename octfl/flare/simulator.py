"""Running a simulated federation on NVFlare's simulator, in a child process."""

import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.settings import RunSettings
from octfl.flare.job_definition import OctflJob
from octfl.flare.names import RESULT_FOLDER
from octfl.flare.outcome import raise_stored_failure, relay_log
from octfl.flare.processes import marked_environment, safe_python, safe_temporary_folder, stop_marked
from octfl.flare.simulator_workspace import write_workspace
from octfl.reporting.stored import SUMMARY, read_summary
from octfl.reporting.summary import Summary
from octfl.runs.runner import RUN_LOG

_BYTES_PER_SITE = 700 * 2**20
_RESUME_ADVICE = "Pass --resume to continue from the last finished round."


def _write_workspace(
    scratch: Path,
    run: Path,
    method: str,
    settings: RunSettings,
    sites: Mapping[str, SiteConfig],
    coordinator: CoordinatorConfig,
) -> None:
    """Write the job and workspace. The simulator wipes its workspace, so the job reaches the run through a link."""
    run_id = Checkpoint.load(run).run
    OctflJob(method, settings.model_copy(update={"resume_from": run_id, "gpus": 0})).export_job(str(scratch / "jobs"))
    (scratch / "jobs" / method).rename(scratch / "job")
    (scratch / "runs").mkdir()
    (scratch / "runs" / run_id).symlink_to(run)
    coordinator = coordinator.model_copy(update={"runs": scratch / "runs", "summary_to": scratch / SUMMARY})
    write_workspace(scratch / "workspace", sites, coordinator)


def _relay_until_done(process: subprocess.Popen[bytes], run_log: Path, summary: Path) -> None:
    """Repeat the run's log until it has a summary, or the simulator ends. That takes seconds to shut down."""
    run_log.touch()
    with run_log.open(encoding="utf-8") as stream:
        stream.read()  # skips the lines of earlier attempts
        while process.poll() is None and not summary.exists():
            relay_log(stream.read().splitlines())
            time.sleep(0.1)
        relay_log(stream.read().splitlines())


def run_simulator(
    run: Path, method: str, settings: RunSettings, sites: Mapping[str, SiteConfig], coordinator: CoordinatorConfig
) -> Summary:
    """Finish the run in `run` as an NVFlare job, and return its summary. NVFlare's output goes to `nvflare.log`."""
    if len(sites) * _BYTES_PER_SITE > psutil.virtual_memory().available:
        log.warning(
            "The simulator starts a process for each site, and memory may not suffice. --engine local needs less."
        )
    scratch = safe_temporary_folder()
    try:
        _write_workspace(scratch, run, method, settings, sites, coordinator)
        python = safe_python(scratch)
        command = [str(python), "-m", "octfl.flare.simulator_main", str(scratch), *sites]
        log.info("Starting NVFlare's simulator with %d sites", len(sites))
        with (
            (run / "nvflare.log").open("ab") as output,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env=marked_environment(scratch.name, python),
                start_new_session=True,
            ) as process,
        ):
            _relay_until_done(process, run / RUN_LOG, scratch / SUMMARY)
            stop_marked(scratch.name, grace=0)
        results = scratch / "workspace" / "server" / "simulate_job" / RESULT_FOLDER
        raise_stored_failure(results, _RESUME_ADVICE)
        if not (scratch / SUMMARY).exists():
            raise RunError(f"NVFlare's simulator ended before the run did; see {run / 'nvflare.log'}. {_RESUME_ADVICE}")
        return read_summary(scratch / SUMMARY)
    finally:
        stop_marked(scratch.name, grace=0)
        shutil.rmtree(scratch, ignore_errors=True)
