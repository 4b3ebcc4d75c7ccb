"""Sites that leave a run and come back: whom to wait for, and when to do a round again."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar, runtime_checkable

from octfl.common.errors import RunError
from octfl.common.progress import log

if TYPE_CHECKING:
    from octfl.federation.server.exchange import Federation, Link

T = TypeVar("T")
DISCONNECTED = "it is not connected to the server"
RESTARTED = "it restarted"
STOPPED = "its job process stopped"
_LATE = "it did not answer in time"
_OPENING_REPEATS = 3  # for each site
_OPENING_SECONDS = 300  # long enough for a machine to reboot


class SitesMissing(RunError):
    """The round cannot go on without some sites that gave no answer."""


class _Repeat(Exception):
    """A site was lost before training, where that would count against it for the whole run."""


@runtime_checkable
class Rejoinable(Protocol):
    """A link that knows why a site is absent, and that a site can return to."""

    def absence(self, site: str) -> str | None:
        """Why the site cannot answer in this round, if that is known."""

    def roll_call(self, federation: "Federation", sites: list[str], missed: Mapping[str, str]) -> list[str]:
        """Begin a round with those of `sites` that are there or arriving. Returns those that have a new process."""

    def await_return(self, sites: Collection[str], seconds: float) -> None:
        """Wait until one of `sites` can take part again, for at most `seconds`."""


def why_silent(link: "Link", site: str) -> str:
    """The reason that a site gave no answer."""
    return (link.absence(site) if isinstance(link, Attendance | Rejoinable) else None) or _LATE


def will_wait(link: "Link") -> bool:
    """Whether `SitesMissing` would now have the run wait for the silent sites, and then do the round again."""
    return isinstance(link, Attendance) and link.seconds_to_wait() > 0


def gone_since(link: "Link", answered: Collection[str]) -> dict[str, str]:
    """Give up on those of the sites that have `answered` which are known to be gone by now. Returns why each is."""
    return link.give_up_on_absent(answered) if isinstance(link, Attendance) else {}


class Attendance:
    """The link as the round loop uses it, over all of a coordinator's attempts.

    A site's new process has lost what the old one held in memory, so it joins only as a round begins. A round that
    cannot do without it is done again from the checkpoint, as in a resumed run.
    """

    def __init__(self, link: "Link", deadline: float) -> None:
        self._link, self._deadline = link, deadline
        self._rejoinable = link if isinstance(link, Rejoinable) else None
        self._opening = False
        self._heard: set[str] = set()
        self._silent: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._stalled_since: float | None = None

    def sites(self) -> list[str]:
        """The sites that the job reaches."""
        return self._link.sites()

    def absence(self, site: str) -> str | None:
        """Why the site cannot answer in this round, if that is known."""
        return self._rejoinable.absence(site) if self._rejoinable else None

    def roll_call(
        self, federation: "Federation", sites: list[str], missed: Mapping[str, str], *, opening: bool = False
    ) -> list[str]:
        """Begin a round, or with `opening` the work before training. Returns the sites that have a new process."""
        self._opening, self._silent = opening, set()
        return self._rejoinable.roll_call(federation, sites, missed) if self._rejoinable else []

    def round_saved(self) -> None:
        """Note that the run has advanced, so that its next wait has a whole deadline."""
        self._stalled_since = None

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""
        answers = self._link.exchange(messages, deadline)
        silent = messages.keys() - answers.keys()
        self._heard |= answers.keys()
        self._silent |= silent
        if self._opening and (lost := sorted(site for site in silent if self._may_return(site))):
            raise _Repeat(*lost)
        return answers

    def give_up_on_absent(self, sites: Collection[str]) -> dict[str, str]:
        """Count the absent among `sites` as silent, except before training, which is done again for a lost site."""
        gone = {site: why for site in sites if not self._opening and (why := self.absence(site))}
        self._silent |= gone.keys()
        return gone

    def _may_return(self, site: str) -> bool:
        known = site in self._heard or self.absence(site) in (DISCONNECTED, RESTARTED, STOPPED)
        return known and self._repeats[site] < _OPENING_REPEATS

    def seconds_to_wait(self) -> float:
        """How long the run may still wait for this round's silent sites."""
        if not (self._rejoinable and self._silent):
            return 0
        return self._deadline - (time.monotonic() - self._stalled_since if self._stalled_since else 0)

    def _prepare_repeat(self, lost: Collection[str]) -> None:
        for site in lost:
            log.warning("%s was lost before training: %s. That work begins again.", site, why_silent(self, site))
        give_up = time.monotonic() + min(self._deadline, _OPENING_SECONDS)
        for site in lost:
            self._repeats[site] += 1 if self.absence(site) else _OPENING_REPEATS  # a slow site is tried only once more
            if self._rejoinable:
                self._rejoinable.await_return([site], give_up - time.monotonic())
                if time.monotonic() >= give_up:
                    self._repeats[site] = _OPENING_REPEATS

    def persist(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which goes on from the checkpoint, until no lost site is worth another."""
        while True:
            try:
                return attempt()
            except _Repeat as repeat:
                self._prepare_repeat(repeat.args)
            except SitesMissing as error:
                if not self._rejoinable or (seconds := self.seconds_to_wait()) <= 0:
                    raise
                self._stalled_since = self._stalled_since or time.monotonic()
                log.warning("%s The run waits up to %.0f s for them, and does the round again.", error, seconds)
                self._rejoinable.await_return(self._silent, seconds)
