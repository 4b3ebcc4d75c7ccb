"""A step: one function that the coordinator can ask a site to run."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_type_hints

from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.vector import summed_fields
from octfl.federation.settings import RunSettings

RequestT = TypeVar("RequestT", bound=Record)
ReplyT = TypeVar("ReplyT", bound=Record)
StepT = TypeVar("StepT", bound="Step[Any, Any]")


class Step(Generic[RequestT, ReplyT]):
    """A decorator that makes a function `(site, request) -> reply` a step. Its annotations declare the two messages.

    Attributes:
        works_without_labels: Whether a site with enough scans, but too few labels, can run the step.
    """

    def __init__(self, run: Callable[[Site[Any], RequestT], ReplyT]) -> None:
        hints = get_type_hints(run)
        self.name = run.__name__
        self.run = run
        self.request_type: type[RequestT] = hints["request"]
        self.reply_type: type[ReplyT] = hints["return"]
        self.works_without_labels = False

    def is_masked(self, settings: RunSettings) -> bool:
        """Whether the step's replies are masked in a run with these settings."""
        return False


class SummedStep(Step[RequestT, ReplyT]):
    """A step of which the coordinator needs only the total over the sites, so that its replies can be masked.

    Fields that are annotated `PerSite` are not summed, and travel in the clear.
    """

    def is_masked(self, settings: RunSettings) -> bool:
        return settings.secure_aggregation is True and bool(summed_fields(self.reply_type))


class MaskedStep(SummedStep[RequestT, ReplyT]):
    """A summed step whose replies are masked in every run, whatever `secure_aggregation` says.

    A site that is alone has nobody to share masks with. Its fields that are `ForSites` are sealed all the same.
    """

    def is_masked(self, settings: RunSettings) -> bool:
        return True


def also_without_labels(step: StepT) -> StepT:
    """A decorator that lets a site with few labels, or none, run a step."""
    step.works_without_labels = True
    return step
