"""Stopping long work within a batch, when the job that asked for it has been aborted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from octfl.common.errors import RunError

_signal: ContextVar[Callable[[], bool]] = ContextVar("abort signal", default=lambda: False)


class Aborted(RunError):
    """The job was aborted during a step."""


@contextmanager
def aborted_by(triggered: Callable[[], bool]) -> Iterator[None]:
    """Have this thread's work in the block stop once `triggered` returns true."""
    token = _signal.set(triggered)
    try:
        yield
    finally:
        _signal.reset(token)


def stop_if_aborted() -> None:
    """Raise `Aborted` if the signal has come. Long loops call it between batches."""
    if _signal.get()():
        raise Aborted("The job was aborted. What it had finished can be resumed.")
