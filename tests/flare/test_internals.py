"""What octfl uses of NVFlare's private API is still there, and only `internals.py` uses it."""

import ast
import pkgutil
import re

import pytest

from tests.support import ROOT

SERVER = "nvflare.private.fed.server"
NAMES = {
    "nvflare.apis.impl.wf_comm_server:WFCommServer": "_dead_client_grace",
    "nvflare.apis.impl.controller:Controller": "communicator",
    "nvflare.apis.job_def:Job": "run_aborted",
    "nvflare.app_common.storages.filesystem_storage:FilesystemStorage": "_object_path",
    "nvflare.fuel.f3.cellnet.cell:Cell": "core_cell",
    "nvflare.fuel.f3.cellnet.core_cell:CoreCell": "add_incoming_request_filter is_cell_connected",
    "nvflare.private.admin_defs": "Message MsgHeader ReturnCode",
    "nvflare.private.admin_defs:MsgHeader": "RETURN_CODE",
    "nvflare.private.admin_defs:ReturnCode": "OK",
    "nvflare.private.defs": "ERROR_MSG_PREFIX",
    "nvflare.private.defs:CellChannel": "SERVER_MAIN",
    "nvflare.private.defs:CellChannelTopic": "HEART_BEAT REPORT_JOB_FAILURE",
    "nvflare.private.defs:CellMessageHeaderKeys": "JOB_IDS TOKEN",
    "nvflare.private.defs:ClientStatusKey": "RUNNING_JOBS JOB_ID",
    "nvflare.private.defs:TrainingTopic": "CHECK_STATUS",
    "nvflare.private.fed.utils.fed_utils": "extract_participants split_gpus",
    f"{SERVER}.admin:FedAdminServer": "send_requests timeout",
    f"{SERVER}.fed_server:FederatedServer": "admin_server",
    f"{SERVER}.job_runner:JobRunner": "running_jobs resolve_client_outcome _make_deploy_message _save_workspace",
    f"{SERVER}.server_engine:ServerEngine": "args get_cell job_runner run_processes server start_client_job",
}
LISTED = [(owner, name) for owner, names in NAMES.items() for name in names.split()]


def has(owner, name):
    """Whether a module or class has the name, or a constructor of the class mentions it."""
    constructors = [getattr(vars(base).get("__init__"), "__code__", None) for base in getattr(owner, "__mro__", [])]
    return hasattr(owner, name) or any(name in code.co_names for code in constructors if code)


@pytest.mark.parametrize(("owner", "name"), LISTED)
def test_nvflare_still_has(owner, name):
    assert has(pkgutil.resolve_name(owner), name), f"NVFlare has removed {owner}.{name}. See flare/internals.py."


def test_the_list_has_every_private_import_and_attribute_of_the_module():
    nodes = list(ast.walk(ast.parse((ROOT / "octfl/flare/internals.py").read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and ".private" in node.module]
    used = {alias.name for node in imports for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"]
    used |= {node.attr for node in attributes if re.match("_[a-z]", node.attr)}

    assert len(used) > 10
    assert used <= {name for _, name in LISTED} | {owner.partition(":")[2] for owner in NAMES}


def test_no_other_module_uses_it():
    private = re.compile(r"nvflare\.private|job_runner|run_processes|core_cell|admin_server|\.communicator")
    assert [path.name for path in (ROOT / "octfl").rglob("*.py") if private.search(path.read_text())] == [
        "internals.py"
    ]
