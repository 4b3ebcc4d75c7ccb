"""`octfl simulator init`: a workspace in which NVFlare's own simulator can run octfl's jobs."""

import json
import shutil
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from octfl.common.errors import InputError
from octfl.data.cache.store import user_cache
from octfl.federation.client.inventory import listing_classes
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.federation.layout import require_nvflare_names, sharing_one_machine, site_folders, test_folder
from octfl.flare.names import CONTROLLER, COORDINATOR_FILE, EXECUTOR, SIMULATED_SITES
from octfl.flare.processes import require_safe_paths
from octfl.storage.files import require_new, require_outside, write_atomic


def write_workspace(workspace: Path, sites: Mapping[str, SiteConfig], coordinator: CoordinatorConfig) -> None:
    """Write the workspace's `local/` folder, of which the simulator gives every participant a copy."""
    local = workspace / "local"
    coordinator.write(local / COORDINATOR_FILE)
    shutil.rmtree(local / SIMULATED_SITES, ignore_errors=True)
    for name, site in sites.items():
        taking_turns = site.model_copy(update={"turns": workspace / "server" / "turns"})
        taking_turns.write(local / SIMULATED_SITES / f"{name}.yaml")
    resources = {"format_version": 2, "class_allow_list": [CONTROLLER, EXECUTOR]}
    write_atomic(local / "resources.json", json.dumps(resources, indent=2) + "\n")


def prepare_workspace(federation: Path, names: Sequence[str], workspace: Path) -> None:
    """Set up those sites of a federation folder. Their state and the run are kept until the next simulation."""
    require_nvflare_names(names)
    require_safe_paths(workspace)
    require_outside(workspace, federation)
    if federation.resolve().is_relative_to(workspace.resolve()):
        raise InputError(
            f"NVFlare's simulator empties {workspace}, which holds {federation}. Choose another workspace."
        )
    folders = {name: folder for name, folder in site_folders(federation).items() if name in names}
    sites = {
        name: listing_classes(site).model_copy(update={"state": workspace / name / "state"})
        for name, site in sharing_one_machine(folders, workspace, user_cache(), None).items()
    }
    runs = workspace / "server" / "runs"
    write_workspace(workspace, sites, CoordinatorConfig(runs=runs, test=test_folder(federation), cache=user_cache()))


def init_simulator(federation: str | PathLike[str], *, workspace: str | PathLike[str]) -> list[str]:
    """Prepare a workspace for `nvflare simulator`, and return the sites' names. It needs a thread for each.

    Args:
        federation: One data folder per site, and optionally `test/`.
        workspace: A new folder. Each simulation empties it, except for the settings in `local/`.
    """
    sites = list(site_folders(Path(federation)))
    require_new(Path(workspace), "Choose another --workspace")
    prepare_workspace(Path(federation), sites, Path(workspace).absolute())
    return sites
