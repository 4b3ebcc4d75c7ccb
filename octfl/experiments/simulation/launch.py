"""Checking a federation folder against a simulation's settings, and running it on either engine."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

from octfl.audit.log import LOG_NAME
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import some, suggest
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory, warn_of_problems
from octfl.data.records import Inventory
from octfl.experiments.split.truth import score_run
from octfl.federation.client.inventory import listing_classes, site_inventory
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.federation.evaluation import check_test_classes
from octfl.federation.layout import require_nvflare_names, sharing_one_machine, site_folders, test_folder
from octfl.federation.local import LocalLink
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.server.joining import agree_on_classes, check_sites
from octfl.federation.settings import BUILT_IN, Settings
from octfl.methods import find_method
from octfl.reporting.report import try_report
from octfl.reporting.stored import SUMMARY
from octfl.runs.runner import finish_run
from octfl.storage.files import read_mapping, usable_cores, write_json
from octfl.storage.versions import Version
from octfl.training.device import choose_compute


def _local_paths(settings: Settings, section: str, kind: Literal["file or folder", "folder"]) -> dict[str, Path]:
    """Resolve the settings that are paths in a simulation, where a job would give a name in `coordinator.yaml`."""
    paths = {}
    for key, name in settings.local_names(section).items():
        paths[name] = Path(name).expanduser().absolute()
        if not (paths[name].is_dir() if kind == "folder" else paths[name].exists()):
            choices = ", ".join(BUILT_IN[section])
            raise InputError(f"'{key}' is '{name}', which is no {kind}. Give {choices} or the path of a {kind}.")
    return paths


def _check_classes(inventories: Mapping[str, Inventory], settings: Settings) -> list[str]:
    for inventory in inventories.values():
        for scan in inventory.scans:
            if settings.classes and scan.row and scan.label and scan.label not in settings.classes:
                advice = suggest(scan.label, settings.classes)
                raise InputError(f"{inventory.table}, row {scan.row}: '{scan.label}' is not in 'classes'. {advice}")
    return agree_on_classes({name: i.class_counts() for name, i in inventories.items()}, settings.classes)


def _read_sites(sites: Mapping[str, SiteConfig], settings: Settings) -> dict[str, Inventory]:
    try:
        inventories = {name: site_inventory(site, settings.preparation) for name, site in sites.items()}
        if all(lacks := [lack_of_labels(site, inventories[name]) for name, site in sites.items()]):
            raise InputError(f"No site has enough labelled scans. {lacks[0]}")
        return inventories
    except InputError as error:
        if any(path.is_dir() or path.stem == "labels" for site in sites.values() for path in site.data.iterdir()):
            raise
        raise InputError(f"{error} If these folders are classes and not sites, run 'octfl data split' first.") from None


def _shared_scans(sites: Mapping[str, Inventory], test: Inventory | None) -> Iterator[str]:
    """Warn of scans that are in two places, which only a simulation can see. Yields the warnings without file names."""
    pixels = {name: {scan.pixel_hash for scan in inventory.scans} for name, inventory in sites.items()}
    for a, b in combinations(sites, 2):
        if copies := [scan.file for scan in sites[a].scans if scan.pixel_hash in pixels[b]]:
            yield (text := f"{len(copies)} scans of {a} are also at {b}, so each vouches for the other's labels")
            log.warning("%s: %s", text, some(copies))
    trained = set().union(*pixels.values())
    if test and (leaked := [scan.file for scan in test.scans if scan.pixel_hash in trained]):
        yield (text := f"{len(leaked)} test scans are also at a site, which flatters the scores")
        log.warning("%s: %s", text, some(leaked))


def _read_everything(sites: dict[str, SiteConfig], coordinator: CoordinatorConfig, settings: Settings) -> list[str]:
    """Read and check every data folder before the run, on all cores and where errors may show file names.

    Each site gets its classes written out. Returns notes for the report.
    """
    inventories = _read_sites(sites, settings)
    for name, inventory in inventories.items():
        warn_of_problems(inventory)
        sites[name] = listing_classes(sites[name], inventory)
    classes, test = _check_classes(inventories, settings), None
    if coordinator.test:
        test = take_inventory(coordinator.test, Cache(user_cache()), preparation=settings.preparation)
        warn_of_problems(test)
        check_test_classes(coordinator.test, list(test.class_counts()), classes)
    return [f"{text}." for text in _shared_scans(inventories, test)]


def _run_locally(
    run: Path, method: str, settings: Settings, sites: Mapping[str, SiteConfig], coordinator: CoordinatorConfig
) -> None:
    runtimes = {name: SiteRuntime(name, config, find_method) for name, config in sites.items()}
    threads = max(config.threads or 1 for config in sites.values())
    with LocalLink(runtimes, workers=max(1, usable_cores() // threads)) as link:
        finish_run(run, method, settings, link, coordinator, "local")


def launch(source: Path, run: Path, name: str, chosen: Settings, engine: str, *, resume: bool) -> dict[str, Any]:
    """Run the method `name` over the federation in `source`, into the folder `run`, and return the summary."""
    folders = site_folders(source)
    sites = sharing_one_machine(folders, run / "sites", user_cache(), chosen.threads)
    coordinator = CoordinatorConfig(
        runs=run.parent,
        test=test_folder(source) if find_method(name).trains else None,
        weights=_local_paths(chosen, "weights", "file or folder"),
        public_data=_local_paths(chosen, "public_data", "folder"),
        device=chosen.device,
        cache=user_cache(),
    )
    if engine == "nvflare":
        require_nvflare_names(sites)
    choose_compute(chosen.device)
    check_sites(chosen, list(sites))
    find_method(name).check(chosen, list(sites))
    notes = _read_everything(sites, coordinator, chosen)

    if not resume:
        Checkpoint.begin(run, f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}", name, chosen)
    with _discarded_if_unbegun(run, keep=resume):
        if engine == "local":
            _run_locally(run, name, chosen, sites, coordinator)
        else:
            from octfl.flare.simulator import run_simulator  # NVFlare is slow to import

            run_simulator(run, name, chosen, sites, coordinator)
    summary = read_mapping(run / SUMMARY, Version.SUMMARY)
    summary |= {"notes": summary["notes"] + notes, "truth": score_run(source, run, summary["sites"])}
    write_json(run / SUMMARY, summary, Version.SUMMARY)
    try_report(run)
    return json.loads((run / SUMMARY).read_bytes())


@contextmanager
def _discarded_if_unbegun(run: Path, keep: bool) -> Iterator[None]:
    """Remove a new run that bad input stops before any site has opened it, so the command can be repeated."""
    try:
        yield
    except InputError:
        if not keep and not any(run.glob(f"sites/*/{LOG_NAME}")):
            shutil.rmtree(run)
        raise
