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
from nvflare.lighter.prov_utils import prepare_builders
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner
from nvflare.lighter.spec import Builder

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.federation.layout import require_plain_names
from octfl.flare.hardening import HardenedKits
from octfl.storage.files import read_mapping, require_new, write_atomic
from octfl.storage.versions import Version

_AUTHORITY_FOLDER = "_authority"
_ROOT_VALID_DAYS = 3650
_COMPARE_WITH_TEMPLATE = "Compare it with site_templates/project.yml."
_WORKSPACE_BUILDER = "nvflare.lighter.impl.workspace.WorkspaceBuilder"
_FILE_BUILDER = "nvflare.lighter.impl.static_file.StaticFileBuilder"
_CERT_BUILDER = "nvflare.lighter.impl.cert.CertBuilder"
_SIGNATURE_BUILDER = "nvflare.lighter.impl.signature.SignatureBuilder"


def builders_with(builder: dict[str, Any], listed: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """A project's builders, or else the usual ones, and then `builder`, which precedes only the signing of the kits."""
    usual: list[dict[str, Any]] = [
        {"path": _WORKSPACE_BUILDER},
        {"path": _FILE_BUILDER},
        {"path": _CERT_BUILDER, "args": {"root_valid_days": _ROOT_VALID_DAYS}},
    ]
    builders = listed or usual
    paths = [other.get("path") for other in builders]
    position = paths.index(_SIGNATURE_BUILDER) if _SIGNATURE_BUILDER in paths else len(paths)
    return [*builders[:position], builder, *builders[position:]]


def _parse_builders(description: dict[str, Any], source: str) -> list[Builder]:
    hardening = {"path": f"{HardenedKits.__module__}.{HardenedKits.__name__}"}
    try:
        builders = prepare_builders({"builders": builders_with(hardening, description.get("builders"))})
    except Exception as error:  # a builder may be anyone's class
        raise InputError(f"{source}: NVFlare cannot use its 'builders' ({error}). {_COMPARE_WITH_TEMPLATE}") from error
    present = {f"{kind.__module__}.{kind.__name__}" for builder in builders for kind in type(builder).__mro__}
    for required in (_WORKSPACE_BUILDER, _FILE_BUILDER, _CERT_BUILDER):
        if required not in present:
            raise InputError(f"{source}: 'builders' lacks {required}. {_COMPARE_WITH_TEMPLATE}")
    return builders


def _parse_project(description: dict[str, Any], source: str) -> Project:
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


def _build_kits(project: Project, builders: list[Builder], authority: Path, renew: bool, source: str) -> Path:
    """Build every kit afresh, and return their folder. Stored certificates are reused unless `renew`."""
    for folder in authority.iterdir():
        if folder.name != project.name:
            raise InputError(f"{authority.parent} holds the kits of the project '{folder.name}'. Choose another --out.")
    certificate_store = authority / project.name / "state" / "cert.json"
    if renew:
        if not certificate_store.exists():
            raise InputError(f"{authority.parent} holds no kits to renew. Give the --out of the first provisioning.")
        _forget_participant_certificates(certificate_store)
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
    builders = _parse_builders(description, source)
    authority = out / _AUTHORITY_FOLDER
    if not authority.is_dir():
        require_new(out)
    authority.mkdir(mode=0o700, parents=True, exist_ok=True)
    built = _build_kits(project, builders, authority.absolute(), renew, source)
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
