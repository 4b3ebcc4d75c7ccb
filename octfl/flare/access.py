"""Trying what a job needs of a hospital's kit: the rights to start and to write, and the way to the server."""

import socket
import ssl
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from nvflare.fuel.sec.authz import AuthzContext, Person
from nvflare.security.security import FLAuthorizer

from octfl.common.errors import InputError
from octfl.flare.kits import in_force, startup_config

Result = tuple[Literal["ok", "warn", "FAIL"], str]
_COMPONENTS = ("resource_manager", "resource_consumer", "process_launcher")
_SUBMITTING_ROLES = ("project_admin", "lead")
_CONNECT_SECONDS = 10


def _refused_roles(kit: Path) -> list[str]:
    """The roles whose jobs NVFlare would refuse here, if their admin is of another organisation."""
    try:
        authorizer = FLAuthorizer("here", in_force(kit, "authorization.json"))
    except (SyntaxError, AssertionError) as error:
        raise InputError(
            f"NVFlare cannot use local/authorization.json: {error}. Correct it, or take it from a new kit."
        ) from None
    admins = {role: Person("admin@elsewhere", "elsewhere", role) for role in _SUBMITTING_ROLES}
    return [role for role, who in admins.items() if not authorizer.authorize(AuthzContext("submit_job", who, who))[0]]


def _names_someone(kit: Path, role: str) -> bool:
    """Whether the role's right depends on who the admin is, which a kit cannot know beforehand."""
    rights = in_force(kit, "authorization.json")["permissions"].get(role, "none")
    return (rights.get("submit_job", "none") if isinstance(rights, dict) else rights) not in ("none", "no")


def job_obstacles(kit: Path, folders: Iterable[Path]) -> list[Result]:
    """List what would keep a job from starting here, or from writing to `folders`, each with its remedy."""
    present = {component.get("id") for component in in_force(kit, "resources.json").get("components", [])}
    found: list[Result] = [
        ("FAIL", f'No job can start without "{name}". Copy that component into local/resources.json from a new kit.')
        for name in _COMPONENTS
        if name not in present
    ]
    if refused := _refused_roles(kit):
        closed = len(refused) == len(_SUBMITTING_ROLES) and not any(_names_someone(kit, role) for role in refused)
        text = f"Jobs of a {' or '.join(refused)} {'are' if closed else 'may be'} refused here."
        found.append(("FAIL" if closed else "warn", f'{text} In local/authorization.json, set "submit_job": "any".'))
    for folder in folders:
        try:
            tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
        except OSError as error:
            found.append(("FAIL", f"Jobs cannot write to {folder}: {error.strerror}. Give it to the site's user."))
    return found


def try_server(kit: Path) -> Iterator[Result]:
    """Shake hands with the server as the site would. Logging in would end a running site's own login."""
    config = startup_config(kit, "client")
    target = config["servers"][0]["service"]["target"]
    host, _, port = target.rpartition(":")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # as in NVFlare, which checks the server's name when it logs in
    try:
        context.load_verify_locations(kit / "startup/rootCA.pem")
        context.load_cert_chain(kit / "startup/client.crt", kit / "startup/client.key")
    except OSError:
        yield "FAIL", "The certificates or key in startup/ cannot be used to connect. Ask the lead for a new startup/."
        return
    try:
        with socket.create_connection((host, int(port)), _CONNECT_SECONDS) as connection:
            context.wrap_socket(connection).close()
    except ssl.SSLCertVerificationError as error:
        yield (
            "FAIL",
            f"{target} answers, but not with a valid certificate of this project ({error.verify_message}). "
            "Tell the lead, and have any proxy that inspects TLS pass this address through.",
        )
    except socket.gaierror:
        yield "warn", f"The name {host} is not known here. Check this machine's DNS, or ask the lead for the address."
    except OSError as error:
        yield (
            "warn",
            f"{target} does not answer ({error.strerror or error}). Ask the lead whether the server runs, and have "
            "the firewall allow connections to it.",
        )
    else:
        yield "ok", f"{target} answers, with a certificate of this project."
