"""The bodies of the page's requests."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from octfl.audit.decisions import Decision


class ViewRequest(BaseModel):
    """A request about a run, by default the latest. If `blind`, nothing gives away an undecided label."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    run: str | None = None
    blind: bool = False


class QueueRequest(ViewRequest):
    """A request for a page of the queue. `pair` is (recorded, proposed); `after` is the last page's `next`."""

    status: Literal["open", "decided", "accepted", "kept", "relabelled", "excluded", "any"] = "open"
    kind: Literal["any", "edit", "propose", "suspect", "sample"] = "any"
    pair: tuple[str | None, str | None] | None = None
    after: tuple[float, str] = (-1, "")


class PollRequest(ViewRequest):
    """A browser tab's poll: it says which scan it is `at`, and asks for the rows of others."""

    tab: Annotated[str, Field(max_length=64)] = ""
    at: str | None = None
    scans: Annotated[list[str], Field(max_length=200)] = []


class DecisionRequest(PollRequest):
    """A decision on the scan as it stood at `version`."""

    version: str
    decision: Decision
    label: str | None = None
    by: Annotated[str, Field(max_length=200)]
    reason: Annotated[str, Field(max_length=2000)]
