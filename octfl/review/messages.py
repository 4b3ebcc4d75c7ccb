"""What the page may ask of the server."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from octfl.audit.decisions import Decision


class Viewing(BaseModel):
    """The run on screen, by default the latest. If `blind`, nothing that gives away an undecided label is sent."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    run: str | None = None
    blind: bool = False


class Filter(Viewing):
    """A page of the queue. `pair` is a recorded and a proposed label; `after` is the last page's `next`."""

    status: Literal["open", "decided", "accepted", "kept", "relabelled", "excluded", "any"] = "open"
    kind: Literal["any", "edit", "propose", "suspect", "sample"] = "any"
    pair: tuple[str | None, str | None] | None = None
    after: tuple[float, str] = (-1, "")


class Watching(Viewing):
    """A browser tab says which scan it is `at`, and asks for news of others."""

    tab: Annotated[str, Field(max_length=64)] = ""
    at: str | None = None
    scans: Annotated[list[str], Field(max_length=200)] = []


class Deciding(Watching):
    """A decision on the scan as it stood at `version`."""

    version: str
    decision: Decision
    label: str | None = None
    by: Annotated[str, Field(max_length=200)]
    reason: Annotated[str, Field(max_length=2000)]
