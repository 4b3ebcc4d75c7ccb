"""The security policy in a kit's `local/` folder: setting it, and checking it."""

import json
from pathlib import Path
from string import Template
from typing import Any, Literal

from octfl.common.errors import InputError
from octfl.flare.names import CONTROLLER, COORDINATOR_FILE, EXECUTOR, STORAGE
from octfl.storage.files import read_mapping, shipped, write_atomic

Kind = Literal["server", "client", "admin"]
_KIT_OF = {"server": "the server's", "client": "a hospital's", "admin": "an admin's"}
_LOG_FORWARDERS = ("site_log_streamer", "log_receiver")
_HEARTBEAT_SECONDS = 120


def startup_config(kit: Path, kind: Kind) -> dict[str, Any]:
    """A kit's `startup/fed_KIND.json`."""
    path = kit / "startup" / f"fed_{kind}.json"
    if not path.is_file():
        raise InputError(
            f"{kit} is not {_KIT_OF[kind]} kit: it has no startup/{path.name}. Give the folder above startup/."
        )
    return read_mapping(path)


def template(name: str, **values: str) -> str:
    """A file of `site_templates/`, with its `$name` fields filled in."""
    return Template((shipped("site_templates") / name).read_text(encoding="utf-8")).substitute(values)


def in_force(kit: Path, name: str) -> dict[str, Any]:
    """Read the kit's file that NVFlare uses: `NAME` if it exists, and else `NAME.default`."""
    own = kit / "local" / name
    path = own if own.exists() else own.with_name(f"{name}.default")
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} ({type(error).__name__}). Correct it, or take it from a new kit."
        ) from None


def harden(kit: Path, kind: Literal["server", "client"]) -> None:
    """Replace those of NVFlare's defaults that are wrong for a hospital."""
    resources = in_force(kit, "resources.json")
    resources["class_allow_list"] = [CONTROLLER if kind == "server" else EXECUTOR]
    resources["components"] = [c for c in resources["components"] if c["id"] not in _LOG_FORWARDERS]
    if kind == "server":
        resources["servers"][0]["heart_beat_timeout"] = _HEARTBEAT_SECONDS
        resources["snapshot_persistor"]["args"]["storage"] = {"path": STORAGE, "args": {"folder": "snapshot-storage"}}
        components = {component["id"]: component for component in resources["components"]}
        components["job_store"].update(path=STORAGE, args={"folder": "."})
        components["job_manager"]["args"]["uri_root"] = "jobs-storage"
        write_atomic(kit / "local" / COORDINATOR_FILE, template(COORDINATOR_FILE))
    else:
        resources["allow_log_streaming"] = False
    write_atomic(kit / "local/resources.json.default", json.dumps(resources, indent=2) + "\n")
    rights = template("server-authorization.json" if kind == "server" else "site-authorization.json")
    write_atomic(kit / "local/authorization.json.default", rights)


def policy_violations(kit: Path) -> list[str]:
    """List what a hospital's kit allows that `harden` forbids, each with its remedy."""
    resources, found = in_force(kit, "resources.json"), []
    if resources.get("class_allow_list") != [EXECUTOR] or resources.get("class_list_enforcement_mode") == "warn":
        found.append(
            f'Jobs can load other classes. In local/resources.json, enforce "class_allow_list": ["{EXECUTOR}"].'
        )
    if resources.get("allow_log_streaming") is not False:
        found.append('Error logs can leave the site. In local/resources.json, set "allow_log_streaming": false.')
    for right, what in (("byoc", "run their own code"), ("shell_commands", "read files")):
        permissions = in_force(kit, "authorization.json").get("permissions", {})
        if roles := [
            r for r, p in permissions.items() if (p.get(right, "none") if isinstance(p, dict) else p) != "none"
        ]:
            found.append(f'{", ".join(roles)} can {what} here. In local/authorization.json, set "{right}": "none".')
    return found


def declared_gpus(kit: Path) -> int:
    """The number of GPUs that a hospital's kit offers to jobs."""
    components = in_force(kit, "resources.json").get("components", [])
    return sum(c.get("args", {}).get("num_of_gpus", 0) for c in components if c.get("id") == "resource_manager")
