"""The settings in an NVFlare job folder."""

import re
from pathlib import Path

from octfl.common.errors import InputError
from octfl.federation.settings import BUILT_IN, RunSettings
from octfl.flare.names import JOB_SETTINGS
from octfl.methods.configuration import configure
from octfl.storage.files import read_mapping
from octfl.storage.versions import Version


def read_job(app: Path) -> tuple[str, RunSettings]:
    """Read the method's name and the settings from a job's `app/` folder."""
    stored = read_mapping(app / "config" / JOB_SETTINGS, Version.JOB)
    return configure(None, None, {}, base=stored)


def require_no_paths(settings: RunSettings) -> None:
    """Refuse settings that name a file of this machine."""
    for section in BUILT_IN:
        for key, value in settings.local_names(section).items():
            if not re.fullmatch(r"[\w-]+", value):
                raise InputError(
                    f"A job carries no path, but '{key}' is '{value}'. List it under '{section}' in the server's "
                    "coordinator.yaml, with a name of letters, digits and '-', and give that name here."
                )
