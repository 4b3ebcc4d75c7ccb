"""`octfl site init`: a hospital's first `site.yaml` and service unit."""

import getpass
import sys
import tempfile
from math import inf
from os import PathLike
from pathlib import Path

import yaml

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import some
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import reading_for
from octfl.federation.client.inventory import rare_classes
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import MAX_CLASSES
from octfl.flare.kits import startup_config, template
from octfl.flare.names import SITE_FILE
from octfl.storage.files import require_outside, write_atomic

_UNIT = "octfl.service"


def _classes_found(scans: Path, kit: Path) -> list[str] | None:
    """The classes of a data folder, or None if it cannot be read with the options that it has so far."""
    remedy = "'classes' is left null. List the right ones there once 'octfl site check' can read the scans."
    try:
        if (listed := reading_for(scans, None).classes) is not None:
            return listed
        with tempfile.TemporaryDirectory(dir=kit) as cache:  # the engineer has yet to choose the cache's place
            inventory = take_inventory(scans, Cache(Path(cache)))
    except InputError as error:
        log.warning("%s %s", error, remedy)
        return None
    found = list(inventory.class_counts())
    if not 0 < len(found) <= MAX_CLASSES:
        log.warning("%s has %d classes, so %s", scans, len(found), remedy)
        return None
    log.info("Found these classes, whose names will leave the site: %s.", ", ".join(found))
    if rare := rare_classes(inventory, SiteConfig.model_fields["min_class_count"].default):
        log.warning(
            "Few patients have %s. If that is a patient's name or a slip, take it out of 'classes' and map it under "
            "'spellings'.",
            some(rare),
        )
    return found


def _yaml(value: object) -> str:
    """A value on one line of YAML, with what YAML cannot hold as it is escaped."""
    return yaml.safe_dump(value, default_style='"', default_flow_style=True, allow_unicode=True, width=inf).strip()


def init_site(kit: str | PathLike[str], *, data: str | PathLike[str]) -> Path:
    """Write a commented `local/site.yaml` and a systemd unit into a hospital's kit, and return the former's path.

    It reads the scans, and lists their classes in that file for the engineer to confirm.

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
    classes = _classes_found(scans, folder)
    fields = {"kit": folder.absolute(), "bin": Path(sys.executable).parent, "user": getpass.getuser()}
    write_atomic(path.with_name(_UNIT), template(_UNIT, **{k: str(v).replace("%", "%%") for k, v in fields.items()}))
    write_atomic(
        path, template(SITE_FILE, data=_yaml(str(scans.absolute())), classes=_yaml(classes) if classes else "null")
    )
    return path
