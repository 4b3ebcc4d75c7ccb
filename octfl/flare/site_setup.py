"""`octfl site init`: making any kit of NVFlare's ready for a hospital."""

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
from octfl.flare.hardening import harden_kit
from octfl.flare.kits import log_changes, render_template, startup_config
from octfl.flare.names import SITE_FILE
from octfl.flare.volumes import container_runtime
from octfl.storage.files import require_outside, write_atomic

_UNIT_FILE = "octfl.service"


def _find_classes(data: Path, kit: Path) -> list[str] | None:
    """The classes of a data folder, or None if it cannot be read with its current reading options."""
    remedy = "'classes' is left null. List the right ones there once 'octfl site check' can read the scans."
    try:
        listed = reading_for(data, None).classes
        if listed is not None:
            return listed
        with tempfile.TemporaryDirectory(dir=kit) as cache:  # the engineer has yet to choose the cache's place
            inventory = take_inventory(data, Cache(Path(cache)))
    except InputError as error:
        log.warning("%s %s", error, remedy)
        return None
    classes = list(inventory.class_counts())
    if not 0 < len(classes) <= MAX_CLASSES:
        log.warning("%s has %d classes, so %s", data, len(classes), remedy)
        return None
    log.info("Found these classes, whose names will leave the site: %s.", ", ".join(classes))
    rare = rare_classes(inventory, SiteConfig.model_fields["min_class_count"].default)
    if rare:
        log.warning(
            "Few patients have %s. If that is a patient's name or a typo, take it out of 'classes' and map it under "
            "'spellings'.",
            some(rare),
        )
    return classes


def _inline_yaml(value: object) -> str:
    """Format a value as one line of YAML, with every string quoted and escaped."""
    return yaml.safe_dump(value, default_style='"', default_flow_style=True, allow_unicode=True, width=inf).strip()


def _systemd_unit(kit: Path) -> str:
    fields = {"kit": kit.absolute(), "bin": Path(sys.executable).parent, "user": getpass.getuser()}
    escaped = {name: str(value).replace("%", "%%") for name, value in fields.items()}
    return render_template(_UNIT_FILE, **escaped)


def _first_site_file(kit: Path, data: Path) -> str:
    """The text of `site.yaml` for a data folder."""
    if not data.is_dir():
        raise InputError(f"{data} is not a folder. Give the folder that holds the scans as --data.")
    require_outside(kit, data)
    site_file = kit / "local" / SITE_FILE
    if site_file.exists():
        raise InputError(f"{site_file} already exists. Edit it, or leave out --data to update only the kit's policy.")
    classes = _find_classes(data, kit)
    return render_template(
        SITE_FILE, data=_inline_yaml(str(data.absolute())), classes=_inline_yaml(classes) if classes else "null"
    )


def init_site(kit: str | PathLike[str], *, data: str | PathLike[str] | None = None) -> Path:
    """Give a hospital's kit octfl's policy, a `site.yaml` and a systemd unit, and return site.yaml's path.

    It logs each change. It reads the scans, and lists their classes in that file for the engineer to confirm.

    Args:
        kit: The folder above `startup/`, from octfl's or NVFlare's provisioning.
        data: The hospital's data folder. Without it, the kit keeps its `site.yaml`, and only its policy is updated.
    """
    kit = Path(kit)
    startup_config(kit, "client")  # raises unless it is a hospital's kit
    site_file = kit / "local" / SITE_FILE
    if data is None and not site_file.exists():
        raise InputError(f"{kit} has no {SITE_FILE} yet. Give the folder that holds the scans as --data.")
    text = None if data is None else _first_site_file(kit, Path(data))
    log_changes(harden_kit(kit, "client", keep_copies=True))
    if text is None:
        return site_file
    if container_runtime(kit):
        log.warning("Jobs run in containers here, so 'data' and 'state' need volumes. 'octfl site check' says how.")
    else:
        write_atomic(kit / "local" / _UNIT_FILE, _systemd_unit(kit))
    write_atomic(site_file, text)
    return site_file
