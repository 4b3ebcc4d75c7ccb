"""octfl's policy for a kit, as changes to NVFlare's own files. It tightens a kit's rights, and never widens them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nvflare.lighter.constants import ProvFileName
from nvflare.lighter.ctx import ProvisionContext
from nvflare.lighter.entity import Project
from nvflare.lighter.spec import Builder
from nvflare.security.security import COMMAND_CATEGORIES

from octfl.common.errors import InputError
from octfl.flare.kits import KitKind, local_config, read_config, render_template
from octfl.flare.names import CONTROLLER, COORDINATOR_FILE, EXECUTOR, GPU_MANAGER, STORAGE
from octfl.storage.files import write_atomic

Config = dict[str, Any]
Changes = Iterator[str]

FORBIDDEN_RIGHTS = {"byoc": "run their own code", "shell_commands": "read files"}
STOCK_GPU_MANAGER = "nvflare.app_common.resource_managers.gpu_resource_manager.GPUResourceManager"
_STOCK_STORAGE = "nvflare.app_common.storages.filesystem_storage.FilesystemStorage"
_STOCK_JOB_STORE = "/tmp/nvflare/jobs-storage"
_STOCK_SNAPSHOTS = "/tmp/nvflare/snapshot-storage"
_RIGHTS = ("submit_job", "clone_job", "manage_job", "download_job", "view", "operate", *FORBIDDEN_RIGHTS)
_LOG_FORWARDERS = ("site_log_streamer", "log_receiver")
_HEARTBEAT_TIMEOUT_SECONDS = 120
_BACKUP_SUFFIX = ".before-octfl"


def granted(rights: Config | str, right: str) -> list[str]:
    """The keys by which a role has a right. It may have one permission for all rights, or one for a single command."""
    if isinstance(rights, str):
        return [] if rights == "none" else [right]
    keys = [right, *(command for command, category in COMMAND_CATEGORIES.items() if category == right)]
    return [key for key in keys if rights.get(key, "none") != "none"]


def _restrict_rights(authorization: Config) -> Changes:
    permissions = authorization["permissions"]
    for role, rights in permissions.items():
        if isinstance(rights, str):
            permissions[role] = dict.fromkeys(_RIGHTS, rights)
    for right, action in FORBIDDEN_RIGHTS.items():
        roles = [role for role, rights in permissions.items() if granted(rights, right)]
        for rights in permissions.values():
            rights.update(dict.fromkeys([right, *granted(rights, right)], "none"))
        if roles:
            yield f'"{right}" is "none", so {", ".join(roles)} can no longer {action} here.'


def _restrict_site_rights(authorization: Config) -> Changes:
    yield from _restrict_rights(authorization)
    for role, rights in authorization["permissions"].items():
        if rights.get("operate") == "any":
            rights["operate"] = "o:site"
            yield f'"operate" is "o:site", so a {role} of another organisation can no longer stop this site.'


def _restrict_classes(resources: Config, allowed: str) -> Changes:
    if resources.get("class_allow_list") != [allowed] or resources.get("class_list_enforcement_mode") == "warn":
        resources["class_allow_list"] = [allowed]
        resources["class_list_enforcement_mode"] = "enforce"
        yield f'"class_allow_list" has only {allowed}, so jobs other than octfl\'s are refused.'
    for component in list(resources["components"]):
        if component["id"] in _LOG_FORWARDERS:
            resources["components"].remove(component)
            yield f'Removed "{component["id"]}", which carries a site\'s error logs to the server.'


def _change_site_resources(resources: Config) -> Changes:
    yield from _restrict_classes(resources, EXECUTOR)
    if resources.get("allow_log_streaming") is not False:
        resources["allow_log_streaming"] = False
        yield '"allow_log_streaming" is false, so no log leaves the site.'
    for component in resources["components"]:
        if component.get("path") == STOCK_GPU_MANAGER:
            component["path"] = GPU_MANAGER
            yield f'"{component["id"]}" gives each job that reserves a GPU one of its own.'


def _change_server_resources(resources: Config) -> Changes:
    yield from _restrict_classes(resources, CONTROLLER)
    server = resources["servers"][0]
    if server.get("heart_beat_timeout", 600) > _HEARTBEAT_TIMEOUT_SECONDS:
        server["heart_beat_timeout"] = _HEARTBEAT_TIMEOUT_SECONDS
        yield f'"heart_beat_timeout" is {_HEARTBEAT_TIMEOUT_SECONDS}, so a silent site holds up a run less long.'
    snapshots = resources["snapshot_persistor"]["args"]
    if snapshots["storage"].get("args", {}).get("root_dir") == _STOCK_SNAPSHOTS:
        snapshots["storage"] = {"path": STORAGE, "args": {"folder": "snapshot-storage"}}
        yield f"Snapshots are kept in the kit, and not in {_STOCK_SNAPSHOTS}."
    components = {component["id"]: component for component in resources["components"]}
    store = components["job_store"]
    if store["path"] == _STOCK_STORAGE:
        store.update(path=STORAGE, args={"folder": ".", **store.get("args", {})})
        yield f'"job_store" is {STORAGE}, which also lets a restarted site rejoin its run.'
    manager = components["job_manager"]["args"]
    if store["path"] == STORAGE and manager["uri_root"] == _STOCK_JOB_STORE:
        manager["uri_root"] = "jobs-storage"
        yield f"New jobs are stored in the kit's jobs-storage/. Any earlier ones stay in {_STOCK_JOB_STORE}."


def _edited(kit: Path, name: str, change: Callable[[Config], Changes]) -> Iterator[tuple[Path, Config, list[str]]]:
    """Change both `NAME` and `NAME.default`: NVFlare reads the first, but its tools rebuild it from the second."""
    local_config(kit, name)  # raises if there is neither
    for path in (kit / "local" / name, kit / "local" / f"{name}.default"):
        if path.exists():
            config = read_config(path)
            try:
                yield path, config, list(change(config))
            except (LookupError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{path} is not laid out as NVFlare 2.9's is ({error!r}). Correct it, or take it from a new kit."
                ) from None


def harden_kit(kit: Path, kind: KitKind, *, keep_copies: bool) -> list[str]:
    """Give a hospital's or the server's kit octfl's policy, and describe each change. A second call makes none.

    Args:
        keep_copies: Keep what each changed file first held, beside it.
    """
    is_site = kind == "client"
    edits = [
        *_edited(kit, "resources.json", _change_site_resources if is_site else _change_server_resources),
        *_edited(kit, "authorization.json", _restrict_site_rights if is_site else _restrict_rights),
    ]
    edits = [(path, config, changes) for path, config, changes in edits if changes]
    signed = [folder for folder in (kit, kit / "local") if (folder / ProvFileName.SIGNATURE_JSON).exists()]
    if edits and signed:
        raise InputError(
            f"{signed[0]} is signed, so it cannot be changed. Have the lead make it with 'octfl provision'."
        )
    described = []
    for path, config, changes in edits:
        described += [f"local/{path.name}: {change}" for change in changes]
        backup = path.with_name(path.name + _BACKUP_SUFFIX)
        if keep_copies and not backup.exists():
            write_atomic(backup, path.read_bytes())
            described.append(f"local/{backup.name}: This is the file as it was.")
        write_atomic(path, json.dumps(config, indent=2) + "\n")
    coordinator_file = kit / "local" / COORDINATOR_FILE
    if not is_site and not coordinator_file.exists():
        write_atomic(coordinator_file, render_template(COORDINATOR_FILE))
        described.append(f"local/{COORDINATOR_FILE}: This new file names the coordinator's own paths.")
    return described


class HardenedKits(Builder):
    """The step of NVFlare's provisioning that hardens each kit. It follows `StaticFileBuilder`."""

    def build(self, project: Project, ctx: ProvisionContext) -> None:
        harden_kit(Path(ctx.get_ws_dir(project.get_server())), "server", keep_copies=False)
        for site in project.get_clients():
            harden_kit(Path(ctx.get_ws_dir(site)), "client", keep_copies=False)
