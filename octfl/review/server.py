"""`octfl review`: serving the review page on the loopback address."""

import logging
import secrets
import socket
from contextlib import closing, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import waitress

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.review.accounts import NOBODY_CAN_SIGN_IN
from octfl.review.index import Busy
from octfl.review.routes import create_app
from octfl.review.service import ReviewService
from octfl.storage.files import read_mapping, write_json
from octfl.storage.versions import Version

_HOST = "127.0.0.1"
_ADDRESS_FILE = "review-address.json"


def _listen(port: int, last_port: int) -> socket.socket:
    """Listen on `port`. For 0, take the last start's port if that is free, so that open pages find the server again."""
    if port == 0:
        with suppress(OSError):
            return socket.create_server((_HOST, last_port))
    if port not in range(65536):
        raise InputError(f"{port} is not a port. Give --port a number up to 65535, or 0 for any free one.")
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(f"Cannot listen on port {port}: {cause}. Choose another --port, or 0 for any.") from None


def serve_review(
    state: str | PathLike[str],
    *,
    port: int = 8765,
    data: str | PathLike[str] | None = None,
    model: str | PathLike[str] | None = None,
    new_token: bool = False,
    no_accounts: bool = False,
) -> None:
    """Serve a site's review page on 127.0.0.1 until interrupted, and print its address, which holds a token.

    Args:
        state: The site's state folder.
        port: The port. With 0, any free one.
        data: The folder of the site's scans, if it has moved since the last run.
        model: A run's folder or a model folder, for heat maps. After a simulation the run's own is found.
        new_token: Replace the token, so that the earlier address stops working. Otherwise it outlasts a restart.
        no_accounts: Let anyone with the address decide, although the site has had accounts.
    """
    service = ReviewService(
        Path(state),
        data=None if data is None else Path(data),
        model=None if model is None else Path(model),
        no_accounts=no_accounts,
    )
    address_file = service.state / _ADDRESS_FILE
    last: dict[str, Any] = {"token": secrets.token_urlsafe(24), "port": 0}
    if address_file.exists() and not new_token:
        last |= read_mapping(address_file, Version.REVIEW_ADDRESS)
    with closing(service), _listen(port, last["port"]) as listener:
        team = service.team()
        if team.accounts and no_accounts:
            raise InputError(f"{state} has accounts. Remove them with 'octfl reviewers remove', or drop --no-accounts.")
        if service.needs_sign_in(team) and not team.accounts:
            raise InputError(f"The last account of {state} was removed. {NOBODY_CAN_SIGN_IN}")
        audience = "give it only to the site's reviewers" if team.accounts else "keep it to yourself"
        with suppress(Busy):  # a small log's faults are reported here, and a large one's on the page
            service.index.sync(None)
        token = last["token"]
        port = listener.getsockname()[1]
        write_json(address_file, {"token": token, "port": port}, Version.REVIEW_ADDRESS, mode=0o600)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a burst of thumbnails is no cause for alarm
        server = waitress.create_server(
            create_app(service, token), sockets=[listener], threads=8, ident="octfl", max_request_body_size=1 << 16
        )
        log.info("Open this address in a browser, and %s. Ctrl-C stops the page.", audience)
        print(f"http://{_HOST}:{port}/?token={token}", flush=True)
        with closing(server):
            server.run()
