"""`octfl site init`: a hospital's first `site.yaml` and service unit."""

import getpass
import json
import sys
from os import PathLike
from pathlib import Path

from octfl.errors import InputError
from octfl.files import require_outside, write_atomic
from octfl.flare.kits import startup_config, template
from octfl.flare.names import SITE_FILE

_UNIT = "octfl.service"


def init_site(kit: str | PathLike[str], *, data: str | PathLike[str]) -> Path:
    """Write a commented `local/site.yaml` and a systemd unit into a hospital's kit, and return the former's path.

    Args:
        kit: The folder above `startup/`.
        data: The hospital's data folder.
    """
    folder, scans = Path(kit), Path(data)
    startup_config(folder, "client")
    if not scans.is_dir():
        raise InputError(f"{scans} is not a folder. Give the folder that holds the scans as --data.")
    require_outside(folder, scans)
    path = folder / "local" / SITE_FILE
    if path.exists():
        raise InputError(f"{path} already exists. Edit it, or remove it to start again.")
    fields = {"kit": folder.absolute(), "bin": Path(sys.executable).parent, "user": getpass.getuser()}
    write_atomic(path.with_name(_UNIT), template(_UNIT, **{k: str(v).replace("%", "%%") for k, v in fields.items()}))
    write_atomic(path, template(SITE_FILE, data=json.dumps(str(scans.absolute()), ensure_ascii=False)))
    return path
