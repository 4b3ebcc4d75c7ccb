"""Running a simulation on either engine, and publishing its summary with the scores against the true labels."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from octfl.audit.log import LOG_NAME
from octfl.common.errors import InputError
from octfl.data.cache.store import user_cache
from octfl.experiments.simulation.preflight import check_data
from octfl.experiments.split.truth import score_run
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.federation.layout import require_nvflare_names, sharing_one_machine, site_folders, test_folder
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.server.joining import check_sites
from octfl.federation.settings import BUILT_IN, RunSettings
from octfl.methods import find_method
from octfl.reporting.stored import SUMMARY
from octfl.reporting.summary import Summary, Truth
from octfl.runs.folder import publish_summary
from octfl.runs.local import LocalLink
from octfl.runs.runner import finish_run
from octfl.storage.files import usable_cores
from octfl.training.device import choose_compute


def _local_paths(settings: RunSettings, section: str, kind: Literal["file or folder", "folder"]) -> dict[str, Path]:
    """Resolve the settings that are paths in a simulation, where a job would give a name in `coordinator.yaml`."""
    paths = {}
    for key, name in settings.local_names(section).items():
        paths[name] = Path(name).expanduser().absolute()
        if not (paths[name].is_dir() if kind == "folder" else paths[name].exists()):
            choices = ", ".join(BUILT_IN[section])
            raise InputError(f"'{key}' is '{name}', which is no {kind}. Give {choices} or the path of a {kind}.")
    return paths


def launch(source: Path, run: Path, method: str, settings: RunSettings, engine: str, *, resume: bool) -> dict[str, Any]:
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
    sites, notes = check_data(sites, coordinator.test, settings)

    def publish(folder: Path, summary: Summary) -> None:
        scores = score_run(source, folder, summary.sites)
        summary.truth = Truth(**scores) if scores else None
        summary.notes = summary.notes + notes
        publish_summary(folder, summary)

    if not resume:
        run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        Checkpoint.begin(run, run_id, method, settings)
    with _removed_on_early_refusal(run, keep=resume):
        if engine == "local":
            with _local_link(sites) as link:
                finish_run(run, method, settings, link, coordinator, "local", publish)
        else:
            from octfl.flare.simulator import run_simulator  # NVFlare is slow to import

            publish(run, run_simulator(run, method, settings, sites, coordinator))
    return json.loads((run / SUMMARY).read_bytes())


def _local_link(sites: Mapping[str, SiteConfig]) -> LocalLink:
    runtimes = {name: SiteRuntime(name, config, find_method) for name, config in sites.items()}
    threads = max(config.threads or 1 for config in sites.values())
    return LocalLink(runtimes, workers=max(1, usable_cores() // threads))


@contextmanager
def _removed_on_early_refusal(run: Path, keep: bool) -> Iterator[None]:
    """Remove a new run that bad input stops before any site has opened it, so the command can be repeated."""
    try:
        yield
    except InputError:
        if not keep and not any(run.glob(f"sites/*/{LOG_NAME}")):
            shutil.rmtree(run)
        raise
