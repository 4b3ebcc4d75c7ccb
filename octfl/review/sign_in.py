"""Signing in to the review page. Flask's signed cookie carries a session's id, and the server can end the session."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from werkzeug.security import check_password_hash, generate_password_hash

from octfl.common.progress import log
from octfl.common.text import counted, fold
from octfl.review.accounts import Account, Team

IDLE_SECONDS = 30 * 60
_FREE_TRIES = 3
_FIRST_WAIT_SECONDS = 5
_LONGEST_WAIT_SECONDS = 15 * 60
_FAILURES_KEPT_SECONDS = 24 * 3600


class SignInNeeded(Exception):
    """The request comes from nobody who is signed in, or the name or password is wrong."""


class TooManyTries(Exception):
    """The name must wait before its next try."""


@dataclass
class _Session:
    account: Account
    last_active: float


@dataclass
class _Failures:
    count: int
    last: float


class Sessions:
    """Who is signed in, and which names have had wrong passwords. Both last as long as the server."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._password_lock = threading.Lock()
        self._sessions: dict[str, _Session] = {}
        self._failures: dict[str, _Failures] = {}

    def _seconds_to_wait(self, name: str) -> int:
        """Compute how long the name must wait before its next try. The wait doubles with each further failure."""
        failures = self._failures.get(name)
        if failures is None or failures.count < _FREE_TRIES:
            return 0
        wait = min(_FIRST_WAIT_SECONDS * 2 ** (failures.count - _FREE_TRIES), _LONGEST_WAIT_SECONDS)
        return math.ceil(failures.last + wait - self._clock())

    def _note_failure(self, name: str) -> None:
        now = self._clock()
        self._failures = {key: old for key, old in self._failures.items() if now - old.last < _FAILURES_KEPT_SECONDS}
        earlier = self._failures[name].count if name in self._failures else 0
        self._failures[name] = _Failures(earlier + 1, now)

    def begin(self, team: Team, name: str, password: str) -> str:
        """Check a password, and return a new session's id. An unknown name is treated like a wrong password."""
        account = team.find(name)
        key = fold(name) + (account.password if account else "")  # so that a new password ends a lockout
        with self._password_lock:  # one at a time, so that tries sent together are slowed too
            wait = self._seconds_to_wait(key)
            if wait > 0:
                raise TooManyTries(f"Too many wrong passwords. Try again in {counted(wait, 'second')}.")
            if account and check_password_hash(account.password, password):
                self._failures.pop(key, None)
                session = secrets.token_urlsafe(24)
                self._sessions[session] = _Session(account, self._clock())
                return session
            if account:
                log.warning("A wrong password was given for %s.", account.name)
            else:
                generate_password_hash(password, "scrypt")  # takes as long as a check
            self._note_failure(key)
        raise SignInNeeded("The name or the password is wrong.")

    def account(self, team: Team, session: str | None, *, active: bool) -> Account | None:
        """Find a session's account, unless that has changed or been idle. Only an `active` request keeps it alive."""
        found = self._sessions.get(session or "")
        now = self._clock()
        if found is None or found.account not in team.accounts or now - found.last_active > IDLE_SECONDS:
            self.end(session)
            return None
        if active:
            found.last_active = now
        return found.account

    def end(self, session: str | None) -> None:
        """Sign a session out."""
        self._sessions.pop(session or "", None)
