"""A site's failures. The coordinator is told one fixed word, and the text goes to `STATE/errors.log`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import torch

from octfl.audit.log import BrokenLog
from octfl.audit.store import DataChanged
from octfl.common.errors import InputError, OctflError
from octfl.data.cache.index import CacheError
from octfl.federation.protocol.messages import Failure, Refusal, Response
from octfl.training.loop import Diverged

_FAILURE_OF: dict[type[Exception], Failure] = {
    DataChanged: "changed",
    Diverged: "diverged",
    BrokenLog: "audit",
    torch.OutOfMemoryError: "device",
    OSError: "disk",
    CacheError: "disk",
}


class Failed(Exception):
    """A failure with its word. The error that it is raised from has the text."""

    def __init__(self, failure: Failure) -> None:
        self.response = Response(failure=failure)


@contextmanager
def failing_as(failure: Failure) -> Iterator[None]:
    """Give that word to any bad input in the block."""
    try:
        yield
    except (InputError, ValueError) as error:
        raise Failed(failure) from error


def response_to(error: Exception) -> Response:
    """All that may leave of an error."""
    if isinstance(error, Failed | Refusal):
        return error.response
    for kind, failure in _FAILURE_OF.items():
        if isinstance(error, kind):
            return Response(failure=failure)
    return Response(failure="internal")


def log_error(state: Path, error: Exception) -> None:
    """Write an error's text, or if it is unexpected its traceback."""
    cause = error.__cause__ if isinstance(error, Failed) and error.__cause__ else error
    text = f"{cause}\n" if isinstance(cause, OctflError) else "".join(traceback.format_exception(cause))
    with (state / "errors.log").open("a", encoding="utf-8", errors="backslashreplace") as out:
        out.write(f"{datetime.now(UTC).isoformat(timespec='seconds')} {text}")
