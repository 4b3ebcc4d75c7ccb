"""Sites that leave a run and come back: whom to wait for, and when to repeat a round."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from octfl.common.progress import log
from octfl.federation.server.link import DISCONNECTED, RESTARTED, STOPPED, Link, Rejoinable
from octfl.federation.server.roster import Roster, SitesMissing

T = TypeVar("T")
_LATE = "it did not answer in time"
_OPENING_REPEATS = 3  # for each site
_OPENING_SECONDS = 300  # long enough for a machine to reboot


class _LostBeforeTraining(Exception):
    """Sites were lost in round 0, where an absence would count against them for the whole run."""

    def __init__(self, sites: list[str]) -> None:
        self.sites = sites


class Attendance:
    """The link as the round loop uses it, over all of a coordinator's attempts.

    A site's new process has lost what the old one held in memory, so it joins only as a round begins. A round that
    cannot do without it is repeated from the checkpoint, as in a resumed run.
    """

    def __init__(self, link: Link, deadline: float) -> None:
        self._link = link
        self._rejoinable = link if isinstance(link, Rejoinable) else None
        self._deadline = deadline
        self._before_training = False
        self._answered_once: set[str] = set()
        self._silent: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._stalled_since: float | None = None

    def sites(self) -> list[str]:
        """The sites that the job reaches."""
        return self._link.sites()

    def absence(self, site: str) -> str | None:
        """Why the site cannot answer in this round, if that is known."""
        return self._rejoinable.absence(site) if self._rejoinable else None

    def why_silent(self, site: str) -> str:
        """The reason that a site gave no answer."""
        return self.absence(site) or _LATE

    def roll_call(self, roster: Roster, missed: Mapping[str, str]) -> list[str]:
        """Begin the roster's round. Returns the sites that have a new process."""
        self._before_training = roster.round == 0
        self._silent = set()
        return self._rejoinable.roll_call(roster, roster.all_sites, missed) if self._rejoinable else []

    def round_saved(self) -> None:
        """Note that the run has advanced, so that its next wait has a whole deadline."""
        self._stalled_since = None

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""
        answers = self._link.exchange(messages, deadline)
        silent = messages.keys() - answers.keys()
        self._answered_once |= answers.keys()
        self._silent |= silent
        may_return = sorted(filter(self._may_return, silent))
        if self._before_training and may_return:
            raise _LostBeforeTraining(may_return)
        return answers

    def give_up_on_absent(self, sites: Collection[str]) -> dict[str, str]:
        """Count as silent those of `sites` that are known to be gone by now. Returns why each is.

        Before training none is given up, since that work is repeated for a lost site.
        """
        if self._before_training:
            return {}
        gone = {site: self.why_silent(site) for site in sites if self.absence(site)}
        self._silent |= gone.keys()
        return gone

    def seconds_to_wait(self) -> float:
        """How long the run may still wait for this round's silent sites."""
        if not (self._rejoinable and self._silent):
            return 0
        waited = time.monotonic() - self._stalled_since if self._stalled_since else 0
        return self._deadline - waited

    def retry_for_lost_sites(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, which goes on from the checkpoint, again whenever a site that it lost may return."""
        while True:
            try:
                return attempt()
            except _LostBeforeTraining as lost:
                self._wait_before_training(lost.sites)
            except SitesMissing as error:
                seconds = self.seconds_to_wait()
                if not self._rejoinable or seconds <= 0:
                    raise
                self._stalled_since = self._stalled_since or time.monotonic()
                log.warning("%s The run waits up to %.0f s for them, and does the round again.", error, seconds)
                self._rejoinable.await_return(self._silent, seconds)

    def _may_return(self, site: str) -> bool:
        known = site in self._answered_once or self.absence(site) in (DISCONNECTED, RESTARTED, STOPPED)
        return known and self._repeats[site] < _OPENING_REPEATS

    def _wait_before_training(self, lost: Collection[str]) -> None:
        for site in lost:
            log.warning("%s was lost before training: %s. That work begins again.", site, self.why_silent(site))
        give_up = time.monotonic() + min(self._deadline, _OPENING_SECONDS)
        for site in lost:
            self._repeats[site] += 1 if self.absence(site) else _OPENING_REPEATS  # a slow site is tried only once more
            if self._rejoinable:
                self._rejoinable.await_return([site], give_up - time.monotonic())
                if time.monotonic() >= give_up:
                    self._repeats[site] = _OPENING_REPEATS
