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
from octfl.federation.layout import require_plain_names
from octfl.flare.kits import harden_server_kit, harden_site_kit
from octfl.storage.files import read_mapping, require_new, write_atomic
from octfl.storage.versions import Version

_AUTHORITY_FOLDER = "_authority"
_ROOT_VALID_DAYS = 3650
_COMPARE_WITH_TEMPLATE = "Compare it with site_templates/project.yml."


def _parse_project(description: dict[str, Any], source: str) -> Project:
    if description.pop("builders", None):
        log.warning("%s: 'builders' is ignored; octfl uses its own.", source)
    try:
        project = prepare_project({"api_version": 3, **description, "allow_log_streaming": False})
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise InputError(f"{source}: {error}. {_COMPARE_WITH_TEMPLATE}") from error
    if not (project.get_server() and project.get_clients() and project.get_admins()):
        raise InputError(f"{source} must list a server, a client and an admin. {_COMPARE_WITH_TEMPLATE}")
    require_plain_names(client.name for client in project.get_clients())
    return project


def _forget_participant_certificates(certificate_store: Path) -> None:
    """Keep only the root certificate and its key, so that NVFlare issues all others anew."""
    stored = json.loads(certificate_store.read_bytes())
    root_only = {key: stored[key] for key in (CtxKey.ROOT_CERT, CtxKey.ROOT_PRI_KEY)}
    write_atomic(certificate_store, json.dumps(root_only), mode=0o600)


def _build_kits(project: Project, authority: Path, renew: bool, source: str) -> Path:
    """Build every kit afresh, and return their folder. Stored certificates are reused unless `renew`."""
    for folder in authority.iterdir():
        if folder.name != project.name:
            raise InputError(f"{authority.parent} holds the kits of the project '{folder.name}'. Choose another --out.")
    certificate_store = authority / project.name / "state" / "cert.json"
    if renew:
        if not certificate_store.exists():
            raise InputError(f"{authority.parent} holds no kits to renew. Give the --out of the first provisioning.")
        _forget_participant_certificates(certificate_store)
    builders = [WorkspaceBuilder(), StaticFileBuilder(), CertBuilder(root_valid_days=_ROOT_VALID_DAYS)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        context = Provisioner(str(authority), builders).provision(project)
    if context.get(CtxKey.BUILD_ERROR):
        last_error = errors.getvalue().splitlines()[-1]
        raise InputError(f"NVFlare could not provision {source}: {last_error}. Correct the project.")
    certificate_store.chmod(0o600)
    return Path(context[CtxKey.CURRENT_PROD_DIR])


def _install_kit(built_kit: Path, kit: Path, kind: str, renew: bool) -> None:
    """Move a new kit into place. Of an existing kit only `startup/` changes, and only with `renew`."""
    startup_file = f"startup/fed_{kind}.json"
    if not kit.exists():
        if kind == "server":
            harden_server_kit(built_kit)
        elif kind == "client":
            harden_site_kit(built_kit)
        built_kit.chmod(0o700)
        built_kit.rename(kit)
    elif renew:
        shutil.copytree(built_kit / "startup", kit / "startup", dirs_exist_ok=True)
    elif (built_kit / startup_file).read_bytes() != (kit / startup_file).read_bytes():
        log.warning("The kit %s no longer matches the project. Pass --renew to issue it again.", kit)


def provision_project(
    description: dict[str, Any], out: Path, *, renew: bool = False, source: str = "The project"
) -> dict[str, Path]:
    """Do the work of `provision` on a project file's contents. Error messages call the project `source`."""
    project = _parse_project(description, source)
    authority = out / _AUTHORITY_FOLDER
    if not authority.is_dir():
        require_new(out)
    authority.mkdir(mode=0o700, parents=True, exist_ok=True)
    built = _build_kits(project, authority.absolute(), renew, source)
    kits = {}
    for participant in project.get_all_participants():
        kits[participant.name] = out / participant.name
        _install_kit(built / participant.name, kits[participant.name], participant.type, renew)
    shutil.rmtree(built)
    return kits


def provision(project: str | PathLike[str], *, out: str | PathLike[str], renew: bool = False) -> dict[str, Path]:
    """Make a kit for each participant that has none in `out` yet, and return every participant's kit.

    Args:
        project: An NVFlare project file, such as `site_templates/project.yml`.
        out: Holds the kits, and the certificate authority in `_authority/`.
        renew: Also put new certificates into the `startup/` folder of every existing kit. The authority stays.
    """
    description = read_mapping(Path(project), Version.PROJECT)
    return provision_project(description, Path(out), renew=renew, source=str(project))
