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
_FREE_TRIES, _FIRST_WAIT, _LONGEST_WAIT, _FORGOTTEN_AFTER = 3, 5, 15 * 60, 24 * 3600


class SignInNeeded(Exception):
    """The request comes from nobody who is signed in, or the name or password is wrong."""


class TooManyTries(Exception):
    """The name must wait before its next try."""


@dataclass
class _Session:
    account: Account
    active: float


class Sessions:
    """Who is signed in, and which names have had wrong passwords. Both last as long as the server."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._checking = clock, threading.Lock()
        self._sessions: dict[str, _Session] = {}
        self._failures: dict[str, tuple[int, float]] = {}

    def _wait(self, name: str) -> int:
        """The seconds until the name may try again, which double with each failure after the first few."""
        count, last = self._failures.get(name, (0, 0))
        if count < _FREE_TRIES:
            return 0
        return math.ceil(last + min(_FIRST_WAIT * 2 ** (count - _FREE_TRIES), _LONGEST_WAIT) - self._clock())

    def begin(self, team: Team, name: str, password: str) -> str:
        """Check a password, and return a new session's id. An unknown name is treated like a wrong password."""
        account, key = team.find(name), fold(name)
        with self._checking:  # one at a time, so that tries sent together are slowed too
            if (wait := self._wait(key)) > 0:
                raise TooManyTries(f"Too many wrong passwords. Try again in {counted(wait, 'second')}.")
            if account and check_password_hash(account.password, password):
                self._failures.pop(key, None)
                self._sessions[session := secrets.token_urlsafe(24)] = _Session(account, self._clock())
                return session
            if account:
                log.warning("A wrong password was given for %s.", account.name)
            else:
                generate_password_hash(password, "scrypt")  # takes as long as a check
            now = self._clock()
            self._failures = {n: found for n, found in self._failures.items() if now - found[1] < _FORGOTTEN_AFTER}
            self._failures[key] = self._failures.get(key, (0, 0))[0] + 1, now
        raise SignInNeeded("The name or the password is wrong.")

    def account(self, team: Team, session: str | None, *, active: bool) -> Account | None:
        """Find a session's account, unless that has changed or been idle. Only an `active` request keeps it alive."""
        found, now = self._sessions.get(session or ""), self._clock()
        if found is None or found.account not in team.accounts or now - found.active > IDLE_SECONDS:
            self.end(session)
            return None
        if active:
            found.active = now
        return found.account

    def end(self, session: str | None) -> None:
        """Sign a session out."""
        self._sessions.pop(session or "", None)
