"""What the coordinator needs of an engine's connection to the sites."""

from collections.abc import Collection, Mapping
from typing import Protocol, runtime_checkable

from octfl.federation.server.roster import Roster

DISCONNECTED = "it is not connected to the server"
RESTARTED = "it restarted"
STOPPED = "its job process stopped"


class Link(Protocol):
    """An engine's connection to the sites."""

    def sites(self) -> list[str]:
        """The sites that the job reaches."""

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""


@runtime_checkable
class Rejoinable(Protocol):
    """A link that knows why a site is absent, and that a site can return to."""

    def absence(self, site: str) -> str | None:
        """Why the site cannot answer in this round, if that is known."""

    def roll_call(self, roster: Roster, sites: list[str], missed: Mapping[str, str]) -> list[str]:
        """Begin a round with those of `sites` that are there or arriving. Returns those that have a new process."""

    def await_return(self, sites: Collection[str], seconds: float) -> None:
        """Wait until one of `sites` can take part again, for at most `seconds`."""
