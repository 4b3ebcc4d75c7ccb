"""`octfl provision`: kits from NVFlare's own provisioning, with a hospital's policy in place of its defaults."""

import contextlib
import io
import json
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

from nvflare.lighter.constants import CtxKey
from nvflare.lighter.entity import Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.flare.kits import harden
from octfl.storage.files import read_mapping, require_new, write_atomic
from octfl.storage.versions import Version

AUTHORITY = "_authority"
_ROOT_DAYS = 3650


def _project(description: dict[str, Any], where: object) -> Project:
    if description.pop("builders", None):
        log.warning("%s: 'builders' is ignored; octfl uses its own.", where)
    try:
        project = prepare_project({"api_version": 3, **description, "allow_log_streaming": False})
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise InputError(f"{where}: {error}. Compare it with site_templates/project.yml.") from error
    if not (project.get_server() and project.get_clients() and project.get_admins()):
        raise InputError(
            f"{where} must list a server, a client and an admin. Compare it with site_templates/project.yml."
        )
    return project


def _build(project: Project, authority: Path, renew: bool, where: object) -> Path:
    """Build every kit afresh, and return their folder. Stored certificates are reused unless `renew`."""
    state = authority / project.name / "state" / "cert.json"
    if others := [folder.name for folder in authority.iterdir() if folder.name != project.name]:
        raise InputError(f"{authority.parent} holds the kits of the project '{others[0]}'. Choose another --out.")
    if renew:
        if not state.exists():
            raise InputError(f"{authority.parent} holds no kits to renew. Give the --out of the first provisioning.")
        stored = json.loads(state.read_bytes())
        write_atomic(state, json.dumps({k: stored[k] for k in (CtxKey.ROOT_CERT, CtxKey.ROOT_PRI_KEY)}), mode=0o600)
    builders = [WorkspaceBuilder(), StaticFileBuilder(), CertBuilder(root_valid_days=_ROOT_DAYS)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        context = Provisioner(str(authority), builders).provision(project)
    if context.get(CtxKey.BUILD_ERROR):
        raise InputError(
            f"NVFlare could not provision {where}: {errors.getvalue().splitlines()[-1]}. Correct the project."
        )
    state.chmod(0o600)
    return Path(context[CtxKey.CURRENT_PROD_DIR])


def provision_project(
    description: dict[str, Any], out: Path, *, renew: bool = False, where: object = "The project"
) -> dict[str, Path]:
    """Do the work of `provision` for a project that has been read already."""
    project = _project(description, where)
    if not (out / AUTHORITY).is_dir():
        require_new(out)
    (out / AUTHORITY).mkdir(mode=0o700, parents=True, exist_ok=True)
    built = _build(project, (out / AUTHORITY).absolute(), renew, where)
    kits = {}
    for participant in project.get_all_participants():
        fresh, kit = built / participant.name, out / participant.name
        settings = f"startup/fed_{participant.type}.json"
        if not kit.exists():
            if participant.type in ("server", "client"):
                harden(fresh, participant.type)
            fresh.chmod(0o700)
            fresh.rename(kit)
        elif renew:
            shutil.copytree(fresh / "startup", kit / "startup", dirs_exist_ok=True)
        elif (fresh / settings).read_bytes() != (kit / settings).read_bytes():
            log.warning("The kit %s no longer matches the project. Pass --renew to issue it again.", kit)
        kits[participant.name] = kit
    shutil.rmtree(built)
    return kits


def provision(project: str | PathLike[str], *, out: str | PathLike[str], renew: bool = False) -> dict[str, Path]:
    """Make a kit for each participant that has none in `out` yet, and return every participant's kit.

    Args:
        project: An NVFlare project file, such as `site_templates/project.yml`.
        out: Holds the kits, and the certificate authority in `_authority/`.
        renew: Also put new certificates into the `startup/` folder of every existing kit. The authority stays.
    """
    return provision_project(read_mapping(Path(project), Version.PROJECT), Path(out), renew=renew, where=project)
