"""The routes for signing in and out and for changing a password, and who it is that makes a request."""

import secrets

from flask import Flask, request, session

from octfl.audit.entries import Draft
from octfl.common.errors import InputError
from octfl.review.accounts import Account, change_own_password
from octfl.review.blindness import Json
from octfl.review.messages import PasswordRequest, SignInRequest, parse_request
from octfl.review.rules import Person
from octfl.review.service import ReviewService
from octfl.review.sign_in import Sessions, SignInNeeded

_POLLS = ("overview", "news")
"""The requests that an unattended tab makes too. They keep no session alive."""


class AccountRoutes:
    """The routes of one application. Each sign-in, sign-out and wrong password of an account is logged."""

    def __init__(self, app: Flask, service: ReviewService, token: str) -> None:
        self._service = service
        self._sessions = Sessions()
        app.secret_key = secrets.token_bytes(32)
        # The cookie's path holds the token, so no other server on this machine is sent it.
        app.config.update(
            SESSION_COOKIE_NAME="octfl-review", SESSION_COOKIE_PATH=f"/{token}/", SESSION_COOKIE_SAMESITE="Strict"
        )
        for route in (self.account, self.sign_in, self.sign_out, self.password):
            app.post(f"/{token}/{route.__name__.replace('_', '-')}")(route)

    def person(self, by: str) -> Person:
        """Identify who makes the request. Tabs share the cookie, so one that goes `by` another name is refused."""
        team = self._service.team()
        if not self._service.needs_sign_in(team):
            return Person(by.strip())
        account = self._sessions.account(team, session.get("id"), active=request.endpoint not in _POLLS)
        if account is None or by not in ("", account.name):
            raise SignInNeeded("Please sign in.")
        return Person(account.name, account.role, two_graders=team.graders == 2)

    def _record(self, action: str, who: Account) -> None:
        self._service.record(Draft(action, who.name, "person", detail={"role": who.role}))

    def _signed_in(self, session_id: str | None) -> Account | None:
        return self._sessions.account(self._service.team(), session_id, active=False)

    def _begin_session(self, name: str, password: str) -> str:
        self._service.index.sync(None)  # so that logging need not wait for a long log to be read
        team = self._service.team()
        try:
            return self._sessions.begin(team, name, password)
        except SignInNeeded:
            known = team.find(name)
            if known:
                self._record("sign_in_failed", known)
            raise

    def account(self) -> Json:
        """Say whether the page needs a sign-in, and who is signed in."""
        found = self._signed_in(session.get("id"))
        team = self._service.team()
        if found is None:
            return {"accounts": self._service.needs_sign_in(team), "name": None, "role": None}
        return {"accounts": True, "name": found.name, "role": found.role, "two_graders": team.graders == 2}

    def sign_in(self) -> Json:
        """Begin a session, which counts only once it is logged."""
        asked = parse_request(SignInRequest)
        self._sessions.end(session.pop("id", None))
        begun = self._begin_session(asked.name, asked.password)
        found = self._signed_in(begun)
        if found is None:
            raise SignInNeeded("The account has just changed. Please try again.")
        self._record("sign_in", found)
        session["id"] = begun
        return self.account()

    def sign_out(self) -> Json:
        """End the session."""
        found = self._signed_in(session.get("id"))
        self._sessions.end(session.pop("id", None))
        if found:
            self._record("sign_out", found)
        return {}

    def password(self) -> Json:
        """Change the password of the person who is signed in. That ends their other sessions."""
        asked = parse_request(PasswordRequest)
        name = self.person(asked.by).name
        try:
            self._sessions.end(self._begin_session(name, asked.old))
        except SignInNeeded:
            raise InputError("That is not your present password.") from None
        change_own_password(self._service.state, name, asked.new, self._service.record)
        session["id"] = self._sessions.begin(self._service.team(), name, asked.new)
        return {}
