"""Reading an NVFlare startup kit, and hardening its security policy."""

import json
from pathlib import Path
from string import Template
from typing import Any, Literal

from octfl.common.errors import InputError
from octfl.flare.names import CONTROLLER, COORDINATOR_FILE, EXECUTOR, STORAGE
from octfl.storage.files import read_mapping, shipped, write_atomic

KitKind = Literal["server", "client", "admin"]
_KIT_OWNERS = {"server": "the server's", "client": "a hospital's", "admin": "an admin's"}
_LOG_FORWARDERS = ("site_log_streamer", "log_receiver")
_HEARTBEAT_TIMEOUT_SECONDS = 120


def startup_config(kit: Path, kind: KitKind) -> dict[str, Any]:
    """Read the kit's `startup/fed_KIND.json`. Raises `InputError` if the folder is not a kit of that kind."""
    path = kit / "startup" / f"fed_{kind}.json"
    if not path.is_file():
        raise InputError(
            f"{kit} is not {_KIT_OWNERS[kind]} kit: it has no startup/{path.name}. Give the folder above startup/."
        )
    return read_mapping(path)


def local_config(kit: Path, name: str) -> dict[str, Any]:
    """Read the JSON file that NVFlare uses: `local/NAME` if it exists, and else `local/NAME.default`."""
    path = kit / "local" / name
    if not path.exists():
        path = path.with_name(f"{name}.default")
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({type(error).__name__}). Correct it, or take it from a new kit."
        ) from None


def render_template(name: str, **fields: str) -> str:
    """The text of a file in `site_templates/`, with its `$field` placeholders filled in."""
    text = (shipped("site_templates") / name).read_text(encoding="utf-8")
    return Template(text).substitute(fields)


def _restricted_resources(kit: Path, allowed_class: str) -> dict[str, Any]:
    resources = local_config(kit, "resources.json")
    resources["class_allow_list"] = [allowed_class]
    resources["components"] = [
        component for component in resources["components"] if component["id"] not in _LOG_FORWARDERS
    ]
    return resources


def _write_policy(kit: Path, resources: dict[str, Any], authorization_template: str) -> None:
    write_atomic(kit / "local/resources.json.default", json.dumps(resources, indent=2) + "\n")
    write_atomic(kit / "local/authorization.json.default", render_template(authorization_template))


def harden_site_kit(kit: Path) -> None:
    """Let jobs load only octfl's executor, and turn off custom code, the remote shell and log streaming."""
    resources = _restricted_resources(kit, EXECUTOR)
    resources["allow_log_streaming"] = False
    _write_policy(kit, resources, "site-authorization.json")


def harden_server_kit(kit: Path) -> None:
    """Let jobs load only octfl's controller, and move the job store from /tmp into the kit."""
    resources = _restricted_resources(kit, CONTROLLER)
    resources["servers"][0]["heart_beat_timeout"] = _HEARTBEAT_TIMEOUT_SECONDS
    resources["snapshot_persistor"]["args"]["storage"] = {"path": STORAGE, "args": {"folder": "snapshot-storage"}}
    components = {component["id"]: component for component in resources["components"]}
    components["job_store"].update(path=STORAGE, args={"folder": "."})
    components["job_manager"]["args"]["uri_root"] = "jobs-storage"
    _write_policy(kit, resources, "server-authorization.json")
    write_atomic(kit / "local" / COORDINATOR_FILE, render_template(COORDINATOR_FILE))
