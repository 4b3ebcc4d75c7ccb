"""The page's routes and the guard before them. They are private to the page, and may change in any release."""

import hmac
import re
import sqlite3
from pathlib import Path
from typing import TypeVar

from flask import Flask, Response, abort, render_template, request
from flask.typing import ResponseReturnValue
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from octfl.errors import InputError, OctflError
from octfl.progress import log
from octfl.review.index import Busy
from octfl.review.log_index import Outdated
from octfl.review.messages import DecisionRequest, PollRequest, QueueRequest, ViewRequest
from octfl.review.service import EditConflict, ReviewService
from octfl.review.views import Json, UnknownScan

RequestT = TypeVar("RequestT", bound=ViewRequest)
_PAGE = Path(__file__).parent / "page"
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, since a tunnel may change it
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _refusal(token: str) -> str | None:
    """Say why this request may not be answered, or return None.

    The token is part of every address. A cookie would also reach every other server on this machine.
    """
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        return "This page answers only at 127.0.0.1 or localhost. From another machine, use an SSH tunnel."
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        return "This page answers no other site."
    given = request.args.get("token", "") if request.path == "/" else request.path.split("/")[1]
    if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        return "Open the address that 'octfl review' printed, with its token. The token is new at each start."
    return None


def _explain(error: Exception, service: ReviewService) -> tuple[Json, int]:
    match error:
        case Busy():
            return {"doing": error.doing, "share": error.share}, 503
        case Outdated():
            service.index.start_over()
            return {"doing": "Reading the audit log again", "share": 0}, 503
        case EditConflict():
            return {"error": "This scan changed while you were looking at it, so nothing was saved."}, 409
        case UnknownScan():
            return {"error": "This run has no such scan."}, 404
        case ValidationError():
            first = error.errors()[0]
            return {"error": f"Bad request: {'.'.join(map(str, first['loc']))}: {first['msg']}."}, 400
        case HTTPException():
            return {"error": error.description}, error.code or 500
        case OctflError():
            return {"error": str(error)}, 422 if isinstance(error, InputError) else 500
        case OSError():
            return {"error": f"{error}. Check the state folder, its permissions and the free disk space."}, 500
        case sqlite3.Error():
            return {"error": f"The page's index failed: {error}. Delete STATE/cache/review.sqlite and restart."}, 500
    log.error("The review page failed: %r", error, exc_info=error)
    return {"error": "The server failed. Its terminal says why."}, 500


def _parse_request(kind: type[RequestT]) -> RequestT:
    if not request.is_json:
        abort(415)
    return kind.model_validate_json(request.get_data())


def create_app(service: ReviewService, token: str) -> Flask:
    """Build the Flask application, which answers nothing without `token`."""
    app = Flask(__name__, static_folder=_PAGE, static_url_path=f"/{token}/page", template_folder=_PAGE)
    app.register_error_handler(Exception, lambda error: _explain(error, service))

    @app.before_request
    def guard() -> Response | None:
        refusal = _refusal(token)
        return Response(refusal, 403, mimetype="text/plain") if refusal else None

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def page() -> str:
        return render_template("index.html", root=f"/{token}")

    @app.post(f"/{token}/overview")
    def overview() -> Json:
        return service.overview(_parse_request(ViewRequest))

    @app.post(f"/{token}/queue")
    def queue() -> Json:
        asked = _parse_request(QueueRequest)
        return service.view(asked).queue(asked)

    @app.post(f"/{token}/news")
    def news() -> Json:
        asked = _parse_request(PollRequest)
        return service.news(asked, service.view(asked))

    @app.post(f"/{token}/scans/<scan>")
    def case(scan: str) -> Json:
        return service.view(_parse_request(ViewRequest)).case(scan)

    @app.post(f"/{token}/scans/<scan>/decision")
    def decision(scan: str) -> Json:
        return service.decide(scan, _parse_request(DecisionRequest))

    @app.get(f"/{token}/scans/<scan>/picture")
    def picture(scan: str) -> ResponseReturnValue:
        return Response(service.picture(request.args["run"], scan, small="small" in request.args), mimetype="image/png")

    return app
