"""The checks of `octfl site check` that concern the NVFlare kit: its policy, certificates and server."""

import tempfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from nvflare.fuel.sec.authz import AuthzContext, Person
from nvflare.security.security import FLAuthorizer

from octfl.common.errors import InputError
from octfl.flare.filters import FILTER_CHAINS, FILTER_REMEDY
from octfl.flare.hardening import FORBIDDEN_RIGHTS, STOCK_GPU_MANAGER, granted
from octfl.flare.kits import components_of, local_config
from octfl.flare.names import EXECUTOR
from octfl.storage.files import read_mapping

Status = Literal["ok", "warn", "FAIL"]
Results = Iterator[tuple[Status, str]]

_OTHER_LAUNCHERS = {"docker_launcher", "k8s_launcher", "slurm_launcher"}  # those of `nvflare deploy prepare`
_SUBMITTING_ROLES = ("project_admin", "lead")
_RENEW_WITHIN_DAYS = 30
_RENEW_REMEDY = "Ask the lead for a new startup/ folder ('octfl provision --renew')."


def _permission(role_permissions: dict[str, Any] | str, right: str) -> Any:
    """A role's permission for one right. NVFlare lets a role have a single permission for all rights."""
    return role_permissions.get(right, "none") if isinstance(role_permissions, dict) else role_permissions


def policy_violations(kit: Path) -> Iterator[str]:
    """Describe what a hospital's kit allows although `harden_kit` forbids it, each with its remedy."""
    resources = local_config(kit, "resources.json")
    if resources.get("class_allow_list") != [EXECUTOR] or resources.get("class_list_enforcement_mode") == "warn":
        yield f'Jobs can load other classes. In local/resources.json, enforce "class_allow_list": ["{EXECUTOR}"].'
    if resources.get("allow_log_streaming") is not False:
        yield 'Error logs can leave the site. In local/resources.json, set "allow_log_streaming": false.'
    permissions = local_config(kit, "authorization.json").get("permissions", {})
    for right, action in FORBIDDEN_RIGHTS.items():
        roles = [role for role in permissions if granted(permissions[role], right)]
        if roles:
            yield f'{", ".join(roles)} can {action} here. In local/authorization.json, set "{right}": "none".'


def declared_gpus(kit: Path) -> int:
    """The number of GPUs that a hospital's kit offers to jobs."""
    return components_of(kit).get("resource_manager", {}).get("args", {}).get("num_of_gpus", 0)


def shares_gpus(kit: Path) -> bool:
    """Whether the kit offers GPUs, but would give every job the same one."""
    return declared_gpus(kit) > 0 and components_of(kit)["resource_manager"].get("path") == STOCK_GPU_MANAGER


def _check_components(kit: Path) -> Results:
    present = components_of(kit).keys()
    required = ["resource_manager"]
    if not present & _OTHER_LAUNCHERS:
        required += ["resource_consumer", "process_launcher"]
    for name in required:
        if name not in present:
            remedy = "Copy that component into local/resources.json from a new kit."
            yield "FAIL", f'No job can start without "{name}". {remedy}'


def _check_submit_right(kit: Path) -> Results:
    """Ask NVFlare's authorizer whether an admin of another organisation may submit jobs to this site."""
    authorization = local_config(kit, "authorization.json")
    try:
        authorizer = FLAuthorizer("here", authorization)
    except (SyntaxError, AssertionError) as error:
        raise InputError(
            f"NVFlare cannot use local/authorization.json: {error}. Correct it, or take it from a new kit."
        ) from None
    refused = []
    for role in _SUBMITTING_ROLES:
        admin = Person("admin@elsewhere", "elsewhere", role)
        allowed, _ = authorizer.authorize(AuthzContext("submit_job", admin, admin))
        if not allowed:
            refused.append(role)
    if not refused:
        return
    roles = " or ".join(refused)
    remedy = 'In local/authorization.json, set "submit_job": "any".'
    # Any permission other than these two names people or organisations, and the real admin may be among them.
    permissions = [_permission(authorization["permissions"].get(role, "none"), "submit_job") for role in refused]
    if len(refused) == len(_SUBMITTING_ROLES) and all(permission in ("none", "no") for permission in permissions):
        yield "FAIL", f"Jobs of a {roles} are refused here. {remedy}"
    else:
        yield "warn", f"Jobs of a {roles} may be refused here. {remedy}"


def _check_writable(folders: Iterable[Path]) -> Results:
    for folder in folders:
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=nearest_existing).close()
        except OSError as error:
            yield "FAIL", f"Jobs cannot write to {folder}: {error.strerror}. Make the site's user its owner."


def check_rights(kit: Path, folders: Iterable[Path]) -> Results:
    """Check that a job can be submitted to the site, can start, and can write to `folders`."""
    problems = [*_check_components(kit), *_check_submit_right(kit), *_check_writable(folders)]
    yield from problems
    if not problems:
        yield "ok", "The lead's jobs are allowed, and can start and write their files."


def check_filters(kit: Path) -> Results:
    """Check the scopes in the kit's `privacy.json`, if it has one. A job that names no scope gets the default."""
    path = kit / "local" / "privacy.json"
    if not path.exists():
        return
    policy = read_mapping(path)
    default_scope = policy.get("default_scope")
    try:
        scopes = {scope["name"]: scope for scope in policy.get("scopes", [])}
        has_default = default_scope in scopes
    except (TypeError, KeyError):
        raise InputError(f"{path} must list its 'scopes', each with a 'name'. See privacy.json.sample.") from None
    filtered = [name for name, scope in scopes.items() if any(scope.get(chain) for chain in FILTER_CHAINS)]
    for name in filtered:
        status: Status = "FAIL" if name == default_scope else "warn"
        yield status, f"The scope '{name}' has filters. {FILTER_REMEDY}"
    if scopes and not has_default:
        yield "FAIL", "local/privacy.json has no 'default_scope' among its scopes, so NVFlare refuses jobs. Name one."
    elif default_scope not in filtered:
        yield "ok", "local/privacy.json has no filter for a job in the default scope."


def check_certificates(kit: Path) -> Results:
    """Check the expiry of the site's and the root certificate, and the permissions of the private key."""
    for name in ("client.crt", "rootCA.pem"):
        try:
            certificate = x509.load_pem_x509_certificate((kit / "startup" / name).read_bytes())
        except ValueError:
            raise InputError(f"startup/{name} is not a certificate. {_RENEW_REMEDY}") from None
        expiry = certificate.not_valid_after_utc
        days_left = (expiry - datetime.now(UTC)).days
        if days_left < 0:
            yield "FAIL", f"{name} expired on {expiry:%Y-%m-%d}. {_RENEW_REMEDY}"
        elif days_left < _RENEW_WITHIN_DAYS:
            yield "warn", f"{name} expires on {expiry:%Y-%m-%d}. {_RENEW_REMEDY}"
        else:
            yield "ok", f"{name} is valid until {expiry:%Y-%m-%d}."
    key = kit / "startup" / "client.key"
    if key.stat().st_mode & 0o077:
        yield "FAIL", f"Other users can read the private key. Run chmod 600 on {key}."
