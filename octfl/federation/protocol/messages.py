"""The envelope of every request and reply, and the fixed words in which a site reports a failure."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from octfl.common.errors import OctflError
from octfl.data.subgroups import MAX_SUBGROUPS, MAX_VALUE_LENGTH
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.sums import SignedKey
from octfl.federation.settings import RUN_ID

HELLO = "hello"
MAX_CLASSES = 50
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Values = Annotated[list[Annotated[str, Field(max_length=MAX_VALUE_LENGTH)]], Field(max_length=MAX_SUBGROUPS)]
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
    "clear": "it refuses to send in the clear what a masked run should sum",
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
    "not noised": "in a private run it sends only what the budget covers",
    "private settings": "a private run keeps the settings and sites that it began with (start a new run)",
}
"""The reasons that a site adds to the failure `method`, by the word that stands for each in the body."""


class Refusal(OctflError):
    """A site's refusal of a request. Only `word`, a key of `REFUSALS`, leaves; the text goes to its errors.log."""

    def __init__(self, word: str, text: str) -> None:
        super().__init__(text)
        self.response = Response(failure="method", body={"refusal": word})


class Request(Record):
    """One step for one site. Each request says all that the site needs to join the run.

    Attributes:
        attempt: An id that is new each time the coordinator starts, so that a site can tell a repeated round.
        settings: All of the run's settings. `secure_aggregation` is true or false here, never `auto`.
        round: 0 before training, and one more than the last round when closing.
    """

    run: str = Field(pattern=RUN_ID)
    attempt: str
    method: str
    settings: dict[str, Any]
    round: int = Field(ge=0)
    step: str
    body: dict[str, Any]


class Hello(Record):
    """The body of the first request, with the hash of the last entry that the run has seen of the site's log."""

    last_entry: str | None = None


class Model(Record):
    """The body of a request that carries only weights."""

    weights: dict[str, np.ndarray]


class FrozenEncoder(Record):
    """The hash of a frozen trunk's weights, and the mean and scale, (D,), that standardise its features."""

    sha256: Sha256
    mean: np.ndarray
    scale: np.ndarray


class Closing(Record):
    """The body of the last request, with the hash of the final model if the method trains one."""

    model: Sha256 | None


class Greeting(Record):
    """A site's answer to the hello. No text from its data ever leaves it but the names of classes and subgroups.

    In a private run it holds only the key, since the rest depends on the site's patients.

    Attributes:
        samples: The number of scans.
        lacks_labels: Whether too few scans have a label for the site to train on.
        lacks_patient_ids: Whether any scan has no patient id.
        has_volume_labels: Whether some slices have the label of a whole volume or eye.
        has_unlabelled_scans: Whether it has any. Only a method that learns from them is told.
        holds_back: Whether the site keeps a test set out of the run.
        subgroups: The common values of each column that the job names and the site allows.
        key: The site's public key for secure aggregation.
    """

    classes: list[str] = Field(default=[], max_length=MAX_CLASSES)
    samples: int = Field(default=0, ge=0)
    lacks_labels: bool = False
    lacks_patient_ids: bool = False
    has_volume_labels: bool = False
    has_unlabelled_scans: bool = False
    holds_back: bool = False
    subgroups: dict[str, Values] = {}
    key: SignedKey | None = None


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

    def describe_failure(self) -> str:
        """The reason for a failure, in the coordinator's own words."""
        assert self.failure
        return REFUSALS.get(str(self.body.get("refusal")), FAILURES[self.failure])
