"""The envelope of every request and reply, and the fixed words in which a site reports a failure.

Release 0.1.0 refuses an envelope with a field or a failure that it does not know, so anything new goes into `body`.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from octfl.common.errors import OctflError
from octfl.federation.protocol.records import Record
from octfl.federation.settings import RUN_ID

HELLO = "hello"
MAX_CLASSES = 50
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Failure = Literal["setup", "data", "method", "version", "changed", "device", "diverged", "audit", "disk", "internal"]
FAILURES: dict[Failure, str] = {
    "setup": "its site.yaml is missing or wrong (run 'octfl site check' there)",
    "data": "its scans or labels cannot be used, or too few are left (see errors.log, or run 'octfl site check' there)",
    "method": "its site.yaml does not allow this method",
    "version": "its octfl does not know this method, a setting or a step (install the coordinator's version there)",
    "changed": "its scans or labels have changed since the run began (start a new run)",
    "device": "it lacks the device asked for, or that device's memory (change 'device' or lower 'batch_size')",
    "diverged": "its loss is no longer finite (lower 'learning_rate')",
    "audit": "its audit log or state does not verify (run 'octfl audit verify' there)",
    "disk": "it cannot write to its state folder or cache (free some disk space there)",
    "internal": "it met an unexpected error (see errors.log in its state folder)",
}
REFUSALS = {
    "unmasked": "its site.yaml requires secure aggregation (set 'secure_aggregation' to true, for a method that sums)",
    "clear": "it sends nothing in the clear that a masked run should sum (install the coordinator's version there)",
    "kit": "it cannot sign with its kit's key (run 'octfl site check' there)",
    "key": "it does not trust a site's key for secure aggregation (see errors.log in its state folder)",
    "few sites": "it refuses a sum over so few sites",
    "other list": "it refuses to sum a step over other sites than before (start a new run)",
    "used masks": "it refuses to mask a changed reply with masks that it has used",
    "range": "its reply holds numbers that are too large for a masked sum (lower 'learning_rate')",
    "filters": "its privacy.json has NVFlare filters, which cannot read octfl's replies (run 'octfl site check' there)",
    "not private": "its site.yaml has an 'epsilon_budget' (run concord-fast with 'epsilon')",
    "budget": "the job would pass its 'epsilon_budget' (lower 'epsilon')",
    "patient ids": "a private run needs patient ids, and its scans have none",
    "not noised": "in a private run it sends only what the budget covers (install the coordinator's version there)",
    "private settings": "a private run keeps the settings and sites that it began with (start a new run)",
}
"""The reasons that a site adds to the failure `method`, by the word that stands for each in the body."""


class Refusal(OctflError):
    """A site's refusal of a request. Only `word`, a key of `REFUSALS`, leaves; the text goes to its errors.log."""

    def __init__(self, word: str, text: str) -> None:
        super().__init__(text)
        self.response = Response(failure="method", body={"refusal": word})


class Request(Record):
    """One step for one site. Each request says all that the site needs to join the run."""

    run: str = Field(pattern=RUN_ID)
    attempt: str
    """An id that is new each time the coordinator starts, so that a site can tell a repeated round."""
    method: str
    settings: dict[str, Any]
    """The settings that differ from their defaults."""
    round: int = Field(ge=0)
    """The round's number: 0 before training, and one more than the last round when closing."""
    step: str
    body: dict[str, Any]


class Greeting(Record):
    """A site's first answer. Class names are the only text from its data that ever leaves it."""

    classes: list[str] = Field(max_length=MAX_CLASSES)
    samples: int = Field(ge=0)


class AuditStatus(Record):
    """The position of a site's log, and counts of what the run did to its labels. A private run has the hash alone."""

    length: int | None
    hash: Sha256
    round_start: int | None
    labels: Sha256 | None
    edits: int | None
    proposals: int | None
    suspects: int | None


class Response(Record):
    """A site's answer to one request. Nothing else leaves the site."""

    failure: Failure | None = None
    greeting: Greeting | None = None
    audit: AuditStatus | None = None
    body: dict[str, Any] = {}

    def why_failed(self) -> str | None:
        """The reason for a failure, in the coordinator's own words."""
        return self.failure and REFUSALS.get(str(self.body.get("refusal")), FAILURES[self.failure])
