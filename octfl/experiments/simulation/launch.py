"""Running a simulation on either engine, and publishing its summary with the scores against the true labels."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from octfl.audit.ledger import opened_runs
from octfl.audit.log import LOG_NAME
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cache.store import user_cache
from octfl.experiments.simulation.preflight import CheckedData, check_data
from octfl.experiments.simulation.site_states import copy_site_states, not_taken_in, take_up_training_states
from octfl.experiments.split.truth import score_run
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig
from octfl.federation.layout import require_nvflare_names, sharing_one_machine, site_folders, test_folder
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.server.joining import check_sites
from octfl.federation.settings import BUILT_IN, RunSettings
from octfl.methods import find_method
from octfl.methods.evaluate.settings import EvaluateSettings
from octfl.reporting.stored import SUMMARY
from octfl.reporting.summary import Summary, Truth
from octfl.runs.folder import publish_summary
from octfl.runs.local import LocalLink
from octfl.runs.runner import finish_run, new_run_id
from octfl.storage.files import usable_cores
from octfl.training.device import choose_compute


def _local_paths(settings: RunSettings, section: str, kind: Literal["file or folder", "folder"]) -> dict[str, Path]:
    """Resolve the settings that are paths in a simulation, where a job would give a name in `coordinator.yaml`."""
    paths = {}
    for key, name in settings.local_names(section).items():
        paths[name] = Path(name).expanduser().absolute()
        if not (paths[name].is_dir() if kind == "folder" else paths[name].exists()):
            choices = f"{', '.join(BUILT_IN[section])} or " if key.endswith(section) else ""
            raise InputError(f"'{key}' is '{name}', which is no {kind}. Give {choices}the path of a {kind}.")
    return paths


def launch(
    source: Path,
    run: Path,
    method: str,
    settings: RunSettings,
    engine: str,
    *,
    resume: bool,
    sites_from: Path | None,
    scores_only: bool,
) -> dict[str, Any]:
    """Run a method over the federation in `source`, into the folder `run`, and return what `summary.json` holds."""
    sites = sharing_one_machine(site_folders(source), run / "sites", user_cache(), settings.threads)
    coordinator = CoordinatorConfig(
        runs=run.parent,
        test=test_folder(source) if find_method(method).trains else None,
        weights=_local_paths(settings, "weights", "file or folder"),
        public_data=_local_paths(settings, "public_data", "folder"),
        device=settings.device,
        cache=user_cache(),
    )
    if engine == "nvflare":
        require_nvflare_names(sites)
    choose_compute(settings.device)
    check_sites(settings, list(sites))
    find_method(method).check(settings, list(sites))
    run_id = Checkpoint.load(run).run if resume else new_run_id()
    notes = list(not_taken_in(run, run_id))
    for note in notes:
        log.warning("%s", note)

    def publish(folder: Path, summary: Summary) -> None:
        scores = None if find_method(method).only_reads else score_run(source, folder, summary.sites, settings.mapping)
        summary.truth = Truth(**scores) if scores else None
        summary.notes = summary.notes + notes
        if checked.test_overlap:
            summary.test_overlap = checked.test_overlap
        publish_summary(folder, summary)

    with _removed_on_early_refusal(run, run_id, keep=resume):
        if sites_from:
            copy_site_states(sites_from, run, sites.keys())
        if isinstance(settings, EvaluateSettings) and not resume:
            notes += take_up_training_states(list(coordinator.weights.values()), run, sites)
        checked = check_data(sites, coordinator.test, find_method(method), settings)
        notes += checked.shared_scans + checked.test_overlap
        if not resume:
            Checkpoint.begin(run, run_id, method, settings)
        if engine == "local":
            with _local_link(checked) as link:
                finish_run(run, method, settings, link, coordinator, "local", publish, scores_only=scores_only)
        else:
            from octfl.flare.simulator import run_simulator  # NVFlare is slow to import

            publish(run, run_simulator(run, method, settings, checked.sites, coordinator))
    return json.loads((run / SUMMARY).read_bytes())


def _local_link(checked: CheckedData) -> LocalLink:
    sites = checked.sites
    runtimes = {
        name: SiteRuntime(name, config, find_method, inventory=checked.inventories[name])
        for name, config in sites.items()
    }
    threads = max(config.threads or 1 for config in sites.values())
    return LocalLink(runtimes, workers=max(1, usable_cores() // threads))


@contextmanager
def _removed_on_early_refusal(run: Path, run_id: str, keep: bool) -> Iterator[None]:
    """Remove a new run that bad input stops before any site has opened it, so the command can be repeated."""
    try:
        yield
    except InputError:
        opened = {name for path in run.glob(f"sites/*/{LOG_NAME}") for _, name in opened_runs(path.parent)}
        if not keep and run_id not in opened:
            shutil.rmtree(run)
        raise
