"""Reading an NVFlare startup kit."""

import json
from pathlib import Path
from string import Template
from typing import Any, Literal

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.storage.files import read_mapping, shipped

KitKind = Literal["server", "client", "admin"]
_KIT_OWNERS = {"server": "the server's", "client": "a hospital's", "admin": "an admin's"}


def startup_config(kit: Path, kind: KitKind) -> dict[str, Any]:
    """Read the kit's `startup/fed_KIND.json`. Raises `InputError` if the folder is not a kit of that kind."""
    path = kit / "startup" / f"fed_{kind}.json"
    if not path.is_file():
        raise InputError(
            f"{kit} is not {_KIT_OWNERS[kind]} kit: it has no startup/{path.name}. Give the folder above startup/."
        )
    return read_mapping(path)


def read_config(path: Path) -> dict[str, Any]:
    """Read one of a kit's JSON files."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({type(error).__name__}). Correct it, or take it from a new kit."
        ) from None


def local_config(kit: Path, name: str) -> dict[str, Any]:
    """Read the JSON file that NVFlare uses: `local/NAME` if it exists, and else `local/NAME.default`."""
    path = kit / "local" / name
    return read_config(path if path.exists() else path.with_name(f"{name}.default"))


def components_of(kit: Path) -> dict[str, dict[str, Any]]:
    """The components of the kit's own process, by id."""
    return {component.get("id"): component for component in local_config(kit, "resources.json").get("components", [])}


def render_template(name: str, **fields: str) -> str:
    """The text of a file in `site_templates/`, with its `$field` placeholders filled in."""
    text = (shipped("site_templates") / name).read_text(encoding="utf-8")
    return Template(text).substitute(fields)


def log_changes(changes: list[str]) -> None:
    """Tell the user what has been changed in a kit."""
    for change in changes:
        log.info("%s", change)
    log.info("Restart the kit if it is running." if changes else "The kit already has octfl's policy.")
