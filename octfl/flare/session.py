"""An admin's session with the server, with the errors of NVFlare's admin API translated into octfl's."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from nvflare.apis.fl_exception import FLCommunicationError
from nvflare.fuel.common.excepts import ConfigError
from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from octfl.common.errors import InputError, RunError
from octfl.flare.kits import startup_config

CONNECTION_ERRORS = (
    ConnectionError,
    TimeoutError,
    RuntimeError,  # raised for any other status, such as a command's timeout
    FLCommunicationError,
    api_spec.InternalError,
    api_spec.SessionClosed,
    api_spec.NoReply,
    api_spec.CommandError,
    api_spec.AuthenticationError,  # once logged in, it means that the server has restarted
)
_REFUSAL_ERRORS = (
    api_spec.InvalidJobDefinition,
    api_spec.AuthorizationError,
    api_spec.InvalidArgumentError,
    api_spec.InvalidTarget,
    api_spec.JobNotDone,
    api_spec.JobNotRunning,
    api_spec.NoClientsAvailable,
)
_NULL_HANDLER = logging.NullHandler()  # without a handler, Python prints NVFlare's log and its tracebacks


class ServerUnreachable(RunError):
    """The server cannot be reached, or the session with it broke."""


def _log_in(kit: Path, name: str, server: str, timeout: float) -> Session:
    try:
        with redirect_stdout(io.StringIO()):  # NVFlare prints a greeting, but standard output is for results
            return new_secure_session(name, str(kit.absolute()), timeout=timeout)
    except api_spec.AuthenticationError as error:
        raise InputError(f"The server {server} does not accept {kit} ({error}). Ask the lead for a new kit.") from error
    except (ConfigError, ValueError, FileNotFoundError) as error:
        raise InputError(f"NVFlare cannot use the kit {kit} ({error}). Ask the lead for a new one.") from error


@contextmanager
def admin_session(kit: Path, timeout: float = 20) -> Iterator[Session]:
    """Log in to the server with an admin's kit."""
    admin = startup_config(kit, "admin")["admin"]
    server = f"{admin['host']}:{admin['port']}"
    logging.getLogger("nvflare").addHandler(_NULL_HANDLER)
    try:
        session = _log_in(kit, admin["username"], server, timeout)
        try:
            yield session
        finally:
            with suppress(*CONNECTION_ERRORS):
                session.close()
    except api_spec.JobNotFound as error:
        raise InputError(
            f"The server {server} has {error}. Give the whole id that 'octfl job submit' printed."
        ) from error
    except _REFUSAL_ERRORS as error:
        raise InputError(
            f"The server {server} refused: {error}. Check the job, and the admin's role and kit."
        ) from error
    except CONNECTION_ERRORS as error:
        raise ServerUnreachable(
            f"The server {server} does not answer ({error}). Check that it is running and reachable, and that "
            "this kit belongs to its project."
        ) from error


def connected_sites(session: Session) -> list[str]:
    """The names of the sites that are connected to the server."""
    return sorted(client.name for client in session.get_connected_client_list())
