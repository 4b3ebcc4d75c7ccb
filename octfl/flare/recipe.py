"""octfl's Recipe, which runs in NVFlare's `SimEnv`, `PocEnv` and `ProdEnv`, and `octfl job export`."""

import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from nvflare.recipe import PocEnv, SimEnv
from nvflare.recipe.spec import ExecEnv, Recipe

from octfl.common.errors import InputError
from octfl.federation.layout import require_nvflare_names, site_folders
from octfl.flare.job_definition import OctflJob
from octfl.flare.jobs import require_no_paths
from octfl.flare.names import COORDINATOR_FILE
from octfl.methods.configuration import configure
from octfl.storage.files import new_folder, read_mapping, require_outside, write_atomic

_LOGIN_SECONDS = 120  # PocEnv logs in 3 s after it has started the server, and by default gives up after 10 s


class OctflRecipe(Recipe):
    """An NVFlare Recipe for any of octfl's methods. The run's folder is `run/` in the job's server workspace."""

    def __init__(
        self,
        method: str | None = None,
        *,
        config: str | PathLike[str] | None = None,
        federation: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        """Check the settings, and define the job.

        Args:
            method: The method's name. It may come from `config` instead.
            config: A YAML file of settings, or the name of a preset.
            federation: For `SimEnv` and `PocEnv`: one data folder per site, and optionally `test/`. The job does not
                carry this path, and `ProdEnv` ignores it.
            **settings: Single settings, which override `config`.
        """
        name, chosen = configure(method, config, settings)
        require_no_paths(chosen)
        self._federation = Path(federation).absolute() if federation else None
        self._min_sites = chosen.min_sites
        self._definition = OctflJob(name, chosen)
        self._scratch = tempfile.TemporaryDirectory(prefix="octfl-recipe-")
        super().__init__(self._definition)

    def process_env(self, env: ExecEnv) -> None:
        """Give the sites of a `SimEnv` or a `PocEnv` their data and octfl's policy."""
        self._definition.job.min_clients = self._min_sites or 1
        if isinstance(env, SimEnv):
            self._prepare_simulator(env)
        elif isinstance(env, PocEnv):
            self._prepare_poc(env)

    def _source(self, env: ExecEnv) -> Path:
        if self._federation is None:
            raise InputError(f"{type(env).__name__} needs scans. Give the recipe a 'federation' folder.")
        return self._federation

    def _sites(self, env: SimEnv | PocEnv) -> list[str]:
        """The sites that the environment names, or else all those of the federation."""
        available = list(site_folders(self._source(env)))
        sites = env.clients or available
        if len(sites) != env.num_clients or not set(sites) <= set(available):
            raise InputError(
                f"{self._federation} has the sites {', '.join(available)}. Give {type(env).__name__} "
                f"num_clients={len(available)}, or some of those names as 'clients'."
            )
        require_nvflare_names(sites)
        return sites

    def _prepare_simulator(self, env: SimEnv) -> None:
        from octfl.flare.simulator_workspace import prepare_workspace  # `job export` needs no reader of scans

        workspace = Path(env.workspace_root, self.name).absolute()
        if self._federation is None and (workspace / "local" / COORDINATOR_FILE).exists():
            return  # `octfl simulator init` has prepared it
        env.clients = self._sites(env)
        prepare_workspace(self._source(env), env.clients, workspace)

    def _prepare_poc(self, env: PocEnv) -> None:
        """`PocEnv` provisions new kits for each run, so a builder in its project makes them ready."""
        from octfl.flare.poc import loopback_project, with_local_sites  # `job export` needs no reader of scans

        source = self._source(env)
        require_outside(Path(env.poc_workspace), source)
        if source.resolve().is_relative_to(Path(env.poc_workspace).resolve()):
            raise InputError(f"PocEnv deletes {env.poc_workspace}, which holds {source}. Move the scans.")
        if env.docker_image or env.use_he:
            raise InputError("This recipe's PocEnv takes neither 'docker_image' nor 'use_he'. Leave them out.")
        project_file = Path(self._scratch.name, "project.yml")
        if env.project_conf_path in ("", str(project_file)):
            project = loopback_project(self._sites(env), admin=env.username)
        else:
            project = read_mapping(Path(env.project_conf_path))
        write_atomic(project_file, yaml.safe_dump(with_local_sites(project, source)))
        env.project_conf_path = str(project_file)
        env.extra.setdefault("login_timeout", _LOGIN_SECONDS)
        # The job is submitted while the sites are starting, and would begin with the first one.
        self._definition.job.min_clients = sum(member["type"] == "client" for member in project["participants"])


def export_job(
    *, out: str | PathLike[str], method: str | None = None, config: str | PathLike[str] | None = None, **settings: Any
) -> Path:
    """Write a job folder for NVFlare's admin console, its simulator or `submit_job`, and return its path.

    Args:
        out: The new job folder.
        method: The method's name. It may come from `config` instead.
        config: A YAML file of settings, or the name of a preset.
        **settings: Single settings, which override `config`.
    """
    recipe = OctflRecipe(method, config=config, **settings)
    with new_folder(Path(out)) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        recipe.export(scratch)
        for entry in Path(scratch, recipe.name).iterdir():
            entry.rename(folder / entry.name)
    return Path(out)
