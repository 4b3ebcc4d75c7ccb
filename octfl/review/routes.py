"""The page's routes and the guard before them. They are private to the page, and may change in any release."""

import hmac
import json
import re
import secrets
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from flask import Flask, Response, abort, render_template, request, session
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException

from octfl.common.errors import InputError, OctflError
from octfl.common.progress import log
from octfl.review.index import Busy
from octfl.review.log_index import Outdated
from octfl.review.messages import (
    DecisionRequest,
    Message,
    PollRequest,
    QueueRequest,
    ReceiptRequest,
    SignInRequest,
    ViewRequest,
)
from octfl.review.rules import EditConflict, Person
from octfl.review.service import ReviewService
from octfl.review.sign_in import Sessions, SignInNeeded, TooManyTries
from octfl.review.views import Json, RunView, UnknownScan

RequestT = TypeVar("RequestT", bound=Message)
ViewT = TypeVar("ViewT", bound=ViewRequest)
AnswerT = TypeVar("AnswerT")
_POLLS = ("overview", "news")
"""The requests that an unattended tab makes too. They keep no session alive."""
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
        return "Open the address that 'octfl review' printed, with its token. The token is new at each start."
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


def _parse_request(kind: type[RequestT]) -> RequestT:
    if not request.is_json:
        abort(415)
    return kind.model_validate_json(request.get_data())


def _account_routes(app: Flask, service: ReviewService, sessions: Sessions, token: str) -> None:
    """Add signing in and out. The cookie's path holds the token, so no other server on this machine is sent it."""
    app.secret_key = secrets.token_bytes(32)
    app.config.update(
        SESSION_COOKIE_NAME="octfl-review", SESSION_COOKIE_PATH=f"/{token}/", SESSION_COOKIE_SAMESITE="Strict"
    )

    @app.post(f"/{token}/account")
    def account() -> Json:
        team = service.team()
        found = sessions.account(team, session.get("id"), active=False)
        return {"accounts": bool(team.accounts), "name": found and found.name, "role": found and found.role}

    @app.post(f"/{token}/sign-in")
    def sign_in() -> Json:
        asked = _parse_request(SignInRequest)
        sessions.end(session.get("id"))
        session["id"] = sessions.begin(service.team(), asked.name, asked.password)
        return account()

    @app.post(f"/{token}/sign-out")
    def sign_out() -> Json:
        sessions.end(session.pop("id", None))
        return {}


def _person(service: ReviewService, sessions: Sessions, by: str) -> Person:
    """Identify who makes the request. Tabs share the cookie, so one that still goes `by` another name is refused."""
    team = service.team()
    if not team.accounts:
        return Person(by.strip())
    account = sessions.account(team, session.get("id"), active=request.endpoint not in _POLLS)
    if account is None or by not in ("", account.name):
        raise SignInNeeded("Please sign in.")
    return Person(account.name, account.role, two_graders=team.graders == 2)


def _review_routes(app: Flask, service: ReviewService, sessions: Sessions, token: str) -> None:
    require_person = partial(_person, service, sessions)

    def answer(kind: type[ViewT], build: Callable[[RunView, ViewT], AnswerT]) -> AnswerT:
        asked = _parse_request(kind)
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
        asked = _parse_request(DecisionRequest)
        return service.decide(scan, asked, require_person(asked.by))

    @app.post(f"/{token}/receipt")
    def receipt() -> Json:
        asked = _parse_request(ReceiptRequest)
        require_person(asked.by)
        return service.receipt(asked.request)

    @app.get(f"/{token}/scans/<scan>/picture")
    def picture(scan: str) -> Response:
        require_person(by="")
        return Response(service.picture(request.args["run"], scan, small="small" in request.args), mimetype="image/png")

    @app.post(f"/{token}/scans/<scan>/heatmap")
    def heatmap(scan: str) -> Response:
        png, about = answer(ViewRequest, lambda view, _: service.heatmap(scan, view))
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

    sessions = Sessions()
    _account_routes(app, service, sessions, token)
    _review_routes(app, service, sessions, token)
    return app
