"""Aggregators, which add up the sites' replies to a `SummedStep`: in the clear here, and under masks in `masking`.

In a differentially private run each site has added its noise by then, so either aggregator serves it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol

from octfl.common.errors import RunError
from octfl.federation.protocol.records import RecordT
from octfl.federation.protocol.statistics import Census
from octfl.federation.protocol.vector import Layout
from octfl.federation.server.channel import Channel
from octfl.federation.step import ReplyT, RequestT, Step


class SumLost(RunError):
    """A site on a masked sum's announced list is lost, so that the masks cannot be removed."""


@dataclass
class Sum(Generic[RecordT]):
    """The sum of a step's replies.

    Attributes:
        each: The reply of each site in the sum. Under masks it has only the fields that are `PerSite`.
    """

    each: dict[str, RecordT]
    _add: Callable[[], RecordT]

    @cached_property
    def total(self) -> RecordT:
        """The sums of all other fields. No field is absent: what no site reported is zero."""
        return self._add()


class Aggregator(Protocol):
    """A way of taking sums."""

    def sum(
        self,
        step: Step[RequestT, ReplyT],
        request: RequestT,
        sites: Iterable[str],
        items: int,
        census: Census | None,
    ) -> Sum[ReplyT]:
        """Have `sites` run `step`, and add up their replies. `Federation.sum` describes the arguments."""


class PlainAggregator:
    """Adds up replies that come in the clear."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def sum(
        self,
        step: Step[RequestT, ReplyT],
        request: RequestT,
        sites: Iterable[str],
        items: int,
        census: Census | None,
    ) -> Sum[ReplyT]:
        """Have `sites` run `step`, and add up their replies."""
        replies = self._channel.replies(step, dict.fromkeys(sites, request))
        for site, reply in list(replies.items()):
            if any(isinstance(value, list) and len(value) != items for _, value in reply):
                self._channel.roster.reject(site)
                del replies[site]
        self._channel.require_quorum()
        gate = self._channel.gate_for(request)
        return Sum(replies, lambda: Layout(step.reply_type, gate, items).add(replies.values()))
