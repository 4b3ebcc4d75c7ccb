"""The bodies of the page's requests."""

from typing import Annotated, Literal, TypeVar

from flask import abort, request
from pydantic import BaseModel, ConfigDict, Field

from octfl.audit.decisions import Decision
from octfl.review.accounts import LONGEST_NAME, LONGEST_PASSWORD

Name = Annotated[str, Field(max_length=LONGEST_NAME)]
Id = Annotated[str, Field(max_length=64)]


class Message(BaseModel):
    """Any request. `by` is the name that its browser `tab` goes by; with accounts it must be the one signed in."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    by: Name = ""
    tab: Id = ""


MessageT = TypeVar("MessageT", bound=Message)


def parse_request(kind: type[MessageT]) -> MessageT:
    """Read the body of the request that is being answered."""
    if not request.is_json:
        abort(415)
    return kind.model_validate_json(request.get_data())


class SignInRequest(Message):
    """A request to sign in as `name`."""

    name: Name
    password: Annotated[str, Field(max_length=LONGEST_PASSWORD)]


class PasswordRequest(Message):
    """A request to change one's own password."""

    old: Annotated[str, Field(max_length=LONGEST_PASSWORD)]
    new: str


class ViewRequest(Message):
    """A request about a run, by default the latest. If `blind`, nothing gives away an undecided label."""

    run: str | None = None
    blind: bool = False


class ReceiptRequest(ViewRequest):
    """A question whether the choice that was sent as `request` has been saved."""

    request: Annotated[Id, Field(min_length=1)]


class QueueRequest(ViewRequest):
    """A request for a page of the queue.

    Attributes:
        pair: The recorded and the proposed label.
        search: Part of a patient id or file name. It looks through all scans, and the filters do not apply.
        after: The last page's `next`.
    """

    status: Literal["open", "waiting", "decided", "accepted", "kept", "relabelled", "other", "excluded", "any"] = "open"
    kind: Literal["any", "edit", "propose", "suspect", "unlabelled", "grade", "referred", "sample", "held_back"] = "any"
    pair: tuple[str | None, str | None] | None = None
    search: Annotated[str, Field(max_length=500)] = ""
    after: tuple[float, str] = (-1, "")


class PollRequest(ViewRequest):
    """A browser tab's poll: it says which scan it is `at`, and asks for the rows of others."""

    at: str | None = None
    scans: Annotated[list[str], Field(max_length=200)] = []


class Choice(BaseModel):
    """A decision, or `other` pathology, or `ask` a colleague, or `send` the item to the graders."""

    model_config = ConfigDict(frozen=True)
    decision: Literal[Decision, "other", "ask", "send"]
    label: str | None = None
    reason: Annotated[str, Field(max_length=2000)]


class DecisionRequest(PollRequest, Choice):
    """A choice for the item as it stood at `version`.

    Attributes:
        request: A random id, by which to ask for a receipt.
        sample: Whether the person is working through the random sample.
    """

    version: str
    request: Id = ""
    sample: bool = False
