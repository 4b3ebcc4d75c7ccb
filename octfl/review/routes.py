"""The page's routes and the guard before them. They are private to the page, and may change in any release."""

import hmac
import io
import json
import re
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from flask import Flask, Response, render_template, request
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from octfl.common.errors import InputError, OctflError
from octfl.common.progress import log
from octfl.review.account_routes import AccountRoutes
from octfl.review.blindness import Json
from octfl.review.export import grading_tables
from octfl.review.index import Busy
from octfl.review.log_index import Outdated
from octfl.review.messages import (
    DecisionRequest,
    PollRequest,
    QueueRequest,
    ReceiptRequest,
    ViewRequest,
    parse_request,
)
from octfl.review.rules import Person
from octfl.review.service import EditConflict, ReviewService
from octfl.review.sign_in import SignInNeeded, TooManyTries
from octfl.review.views import RunView, UnknownScan
from octfl.storage.files import write_csv

Identify = Callable[[str], Person]
ViewT = TypeVar("ViewT", bound=ViewRequest)
AnswerT = TypeVar("AnswerT")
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

    The token is part of every address. In a cookie it would also reach every other server on this machine.
    """
    host = request.headers.get("Host", "")
    if not _LOOPBACK.fullmatch(host):
        return "This page answers only at 127.0.0.1 or localhost. From another machine, use an SSH tunnel."
    if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
        return "This page answers no other site."
    given = request.args.get("token", "") if request.path == "/" else request.path.split("/")[1]
    if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        return "Open the address that 'octfl review' printed, with its token."
    return None


_STATUS = {SignInNeeded: 401, TooManyTries: 429, InputError: 422, OctflError: 500}
"""The HTTP status of each error whose message is fit for the page. The first that matches counts."""


def _error_response(error: Exception, service: ReviewService) -> tuple[Json, int]:
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            return {"error": str(error)}, status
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
        case OSError():
            return {"error": f"{error}. Check the state folder, its permissions and the free disk space."}, 500
        case sqlite3.Error():
            return {"error": f"The page's index failed: {error}. Delete STATE/cache/review.sqlite and restart."}, 500
    log.error("The review page failed: %r", error, exc_info=error)
    return {"error": "The server failed. Its terminal says why."}, 500


def _review_routes(app: Flask, service: ReviewService, require_person: Identify, token: str) -> None:
    def answer(kind: type[ViewT], build: Callable[[RunView, ViewT], AnswerT]) -> AnswerT:
        asked = parse_request(kind)
        return service.show(asked, require_person(asked.by), lambda view: build(view, asked))

    @app.post(f"/{token}/overview")
    def overview() -> Json:
        return answer(ViewRequest, lambda view, _: service.overview(view))

    @app.post(f"/{token}/queue")
    def queue() -> Json:
        return answer(QueueRequest, RunView.queue)

    @app.post(f"/{token}/news")
    def news() -> Json:
        return answer(PollRequest, lambda view, asked: service.news(asked, view))

    @app.post(f"/{token}/scans/<scan>")
    def item(scan: str) -> Json:
        return answer(ViewRequest, lambda view, asked: service.item(scan, asked.tab, view))

    @app.post(f"/{token}/scans/<scan>/decision")
    def decision(scan: str) -> Json:
        asked = parse_request(DecisionRequest)
        return service.decide(scan, asked, require_person(asked.by))

    @app.post(f"/{token}/scans/<scan>/receipt")
    def receipt(scan: str) -> Json:
        asked = parse_request(ReceiptRequest)
        return service.receipt(scan, asked, require_person(asked.by))

    @app.post(f"/{token}/send-held-back")
    def send_held_back() -> Json:
        return answer(ViewRequest, lambda view, _: service.send_held_back(view))

    @app.post(f"/{token}/export")
    def export() -> Json:
        texts = {}
        for name, table in answer(ViewRequest, lambda view, _: grading_tables(view)).items():
            out = io.StringIO()
            write_csv(out, table)
            texts[name] = out.getvalue()
        return texts


def _picture_routes(app: Flask, service: ReviewService, require_person: Identify, token: str) -> None:
    @app.get(f"/{token}/scans/<scan>/picture")
    def picture(scan: str) -> Response:
        require_person("")
        found = service.picture(request.args["run"], scan, small="small" in request.args)
        return Response(found.png, mimetype="image/png", headers={"About": json.dumps(found.about)})

    @app.post(f"/{token}/scans/<scan>/heatmap")
    def heatmap(scan: str) -> Response:
        asked = parse_request(ViewRequest)
        png, about = service.show(asked, require_person(asked.by), lambda view: service.heatmap(scan, view))
        return Response(png, mimetype="image/png", headers={"Heatmap": json.dumps(about)})


def create_app(service: ReviewService, token: str) -> Flask:
    """Build the Flask application, which answers nothing without `token`, and with accounts needs a sign-in too."""
    app = Flask(__name__, static_folder=_PAGE, static_url_path=f"/{token}/page", template_folder=_PAGE)
    app.register_error_handler(Exception, lambda error: _error_response(error, service))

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

    accounts = AccountRoutes(app, service, token)
    _review_routes(app, service, accounts.person, token)
    _picture_routes(app, service, accounts.person, token)
    return app
