"""NVFlare job folders. A job holds settings and names two installed classes. It carries no code and no paths."""

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.common.errors import InputError
from octfl.federation.settings import BUILT_IN, RunSettings
from octfl.flare.names import CONTROLLER, EXECUTOR, JOB_SETTINGS, TASK
from octfl.methods.configuration import configure
from octfl.storage.files import new_folder, read_mapping, write_atomic, write_yaml
from octfl.storage.versions import Version

_POLL_SECONDS = 0.1  # NVFlare's default of 2 would delay every exchange


def write_job(folder: Path, method: str, settings: RunSettings) -> None:
    """Write a job's files into `folder`. Every setting is stored, so that a new default cannot change the job."""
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
    stored = {"method": method, **settings.model_dump(mode="json")}
    write_yaml(folder / "app/config" / JOB_SETTINGS, stored, Version.JOB)


def read_job(app: Path) -> tuple[str, RunSettings]:
    """Read the method's name and the settings from a job's `app/` folder."""
    stored = read_mapping(app / "config" / JOB_SETTINGS, Version.JOB)
    return configure(None, None, {}, base=stored)


def _require_no_paths(settings: RunSettings) -> None:
    for section in BUILT_IN:
        for key, value in settings.local_names(section).items():
            if not re.fullmatch(r"[\w-]+", value):
                raise InputError(
                    f"A job carries no path, but '{key}' is '{value}'. List it under '{section}' in the server's "
                    "coordinator.yaml, with a name of letters, digits and '-', and give that name here."
                )


def export_job(
    *, out: str | PathLike[str], method: str | None = None, config: str | PathLike[str] | None = None, **settings: Any
) -> Path:
    """Write a job folder for NVFlare's admin console or `submit_job`, and return its path.

    Args:
        out: The new job folder.
        method: The method's name. It may come from `config` instead.
        config: A YAML file of settings, or the name of a preset.
        **settings: Single settings, which override `config`.
    """
    method_name, job_settings = configure(method, config, settings)
    _require_no_paths(job_settings)
    with new_folder(Path(out)) as folder:
        write_job(folder, method_name, job_settings)
    return Path(out)
