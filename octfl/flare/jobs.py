"""NVFlare job folders. A job is settings: it names two installed classes, and carries no code or path."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.common.errors import InputError
from octfl.federation.settings import BUILT_IN, Settings
from octfl.flare.names import CONTROLLER, EXECUTOR, JOB_SETTINGS, TASK
from octfl.methods.configuration import configure
from octfl.storage.files import new_folder, write_atomic, write_yaml
from octfl.storage.versions import Version

_POLL_SECONDS = 0.1  # NVFlare's default of 2 would be paid in every exchange


def write_job(folder: Path, method: str, settings: Settings) -> None:
    """Write the job's files into `folder`. Settings at their defaults are left out: an older octfl may lack them."""
    no_filters: dict[str, Any] = {"components": [], "task_data_filters": [], "task_result_filters": []}
    files = {
        "meta.json": {
            "name": method,
            "min_clients": settings.min_sites or 1,
            "resource_spec": {"@default": {"num_of_gpus": settings.gpus}} if settings.gpus else {},
            "deploy_map": {"app": ["@ALL"]},
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "server": {"task_request_interval": _POLL_SECONDS},
            "workflows": [{"id": "coordinator", "path": CONTROLLER, "args": {}}],
            **no_filters,
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": [TASK], "executor": {"path": EXECUTOR, "args": {}}}],
            **no_filters,
        },
    }
    for name, content in files.items():
        write_atomic(folder / name, json.dumps(content, indent=2) + "\n")
    changed = settings.model_dump(exclude_defaults=True)
    write_yaml(folder / "app/config" / JOB_SETTINGS, {"method": method, **changed}, Version.SETTINGS)


def read_job(app: Path) -> tuple[str, Settings]:
    """The method and settings in a job's `app/` folder. `app_configs/` has no say in the absent ones."""
    return configure(None, app / "config" / JOB_SETTINGS, {}, base={})


def export_job(
    *, out: str | PathLike[str], method: str | None = None, config: str | PathLike[str] | None = None, **settings: Any
) -> Path:
    """Write a job folder that the admin console or `submit_job` takes as it is, and return its path.

    Args:
        out: The new job folder.
        method: The method's name. It may come from `config` instead.
        config: A YAML file of settings, or the name of a preset.
        **settings: Single settings, which outrank `config`.
    """
    name, chosen = configure(method, config, settings)
    for section in BUILT_IN:
        for key, value in chosen.local_names(section).items():
            if not re.fullmatch(r"[\w-]+", value):
                raise InputError(
                    f"A job carries no path, but '{key}' is '{value}'. List it under '{section}' in the server's "
                    "coordinator.yaml, with a name of letters, digits and '-', and give that name here."
                )
    with new_folder(Path(out)) as folder:
        write_job(folder, name, chosen)
    return Path(out)
