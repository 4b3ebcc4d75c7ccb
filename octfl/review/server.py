"""`octfl review`: serving the review page on the loopback address."""

import logging
import secrets
import socket
from contextlib import closing, suppress
from os import PathLike
from pathlib import Path

import waitress

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.review.index import Busy
from octfl.review.routes import create_app
from octfl.review.service import ReviewService

_HOST = "127.0.0.1"


def _listen(port: int) -> socket.socket:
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
) -> None:
    """Serve a site's review page on 127.0.0.1 until interrupted, and print its address, which holds a new token.

    Args:
        state: The site's state folder.
        port: The port. With 0, any free one.
        data: The folder of the site's scans, if it has moved since the last run.
        model: A run's folder or a model folder, for heat maps. After a simulation the run's own is found.
    """
    service = ReviewService(
        Path(state), data=None if data is None else Path(data), model=None if model is None else Path(model)
    )
    with closing(service), _listen(port) as listener:
        audience = "give it only to the site's reviewers" if service.team().accounts else "keep it to yourself"
        with suppress(Busy):  # a small log's faults are reported here, and a large one's on the page
            service.index.sync(None)
        token = secrets.token_urlsafe(24)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a burst of thumbnails is no cause for alarm
        server = waitress.create_server(
            create_app(service, token), sockets=[listener], threads=8, ident="octfl", max_request_body_size=1 << 16
        )
        log.info("Open this address in a browser, and %s. Ctrl-C stops the page.", audience)
        print(f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}", flush=True)
        with closing(server):
            server.run()
