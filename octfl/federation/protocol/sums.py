"""The messages of secure aggregation.

A round's first sum takes two exchanges. The sites reply under their own masks and their pairs'; the coordinator
announces the list of those that replied; and each of them reveals the seeds that nothing cancels. That list then holds
for the rest of the round, so a later sum takes one exchange: only the pairs within the list mask, and no seed is ever
revealed. It opens if every listed site replies, and else not at all.

A sum that the coordinator only passes on to the sites is sealed: the first site on the list adds a further mask, which
nothing cancels, and sends its key to each of the others, encrypted.
"""

import hashlib
import json
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Census

REVEAL = "octfl.reveal"
Hex32 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
WrappedKeys = dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{80}$")]]


class SignedKey(Record):
    """A site's public key for one run. A simulated site has no kit, and so neither signature nor certificate."""

    key: Hex32
    signature: str = Field(default="", pattern=r"^([0-9a-f]{2})*$", max_length=4096)
    certificate: str = Field(default="", max_length=16384)


def key_statement(run: str, site: str, key: str) -> bytes:
    """What a site signs with its kit's key."""
    return json.dumps(["octfl key for secure aggregation", run, site, key]).encode()


class Terms(Record):
    """How the replies to one request are to be masked.

    Attributes:
        exchange: A random id, which is new for every request.
        keys: Those of the sites that are asked.
        listed: Whether these sites are an announced list, so that all of them must reply.
        items: The length of each list in the reply.
        census: What the sites' patients come to together, if they have been counted.
        readers: The keys of the run's sites without labels. They add nothing, but may open the sealed totals.
    """

    exchange: Hex32
    keys: dict[str, SignedKey]
    listed: bool
    items: int = Field(ge=0)
    census: Census | None = None
    readers: dict[str, SignedKey] = {}

    def context(self, run: str, number: int, step: str) -> bytes:
        """A digest of all that the sites must agree on for their masks to cancel."""
        keys = sorted((site, signed.key) for site, signed in self.keys.items())
        return hashlib.sha256(json.dumps(["octfl pair mask", run, number, step, self.listed, keys]).encode()).digest()


class MaskedRequest(Record):
    """A step's request, whose reply is to be masked."""

    masking: Terms
    request: dict[str, Any]


class MaskedReply(Record):
    """A reply's summed fields as one masked vector, and its `PerSite` fields in the clear.

    The vector ends in a 1, so that its sum shows whether the masks have cancelled. The site that seals parts of the
    sum adds their key, wrapped for each other site.
    """

    masked: np.ndarray
    clear: dict[str, Any]
    wrapped: WrappedKeys = {}


class Sealed(Record):
    """A sum that only the sites can read. In a request, a site's step gets it as an array.

    Attributes:
        words: The sum in fixed point, under the mask of number `part` of that `exchange`.
        sealer: The site that added the mask, and its public key.
        wrapped: The mask's key, encrypted for each other site.
    """

    words: np.ndarray
    exchange: Hex32
    part: int = Field(ge=0)
    sealer: tuple[str, SignedKey]
    wrapped: WrappedKeys


class Announcement(Record):
    """The sites whose replies in an exchange are summed."""

    exchange: Hex32
    sites: list[str]


class Seeds(Record):
    """A site's own seed, and its seed with each of some other sites."""

    own: Hex32
    pairs: dict[str, Hex32]
