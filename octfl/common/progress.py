"""Progress messages. They go to the `octfl` logger, which the command line sends to standard error."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

log = logging.getLogger("octfl")
T = TypeVar("T")
_SECONDS_BETWEEN_MESSAGES = 5


def in_batches(items: Sequence[T], size: int, doing: str) -> Iterator[Sequence[T]]:
    """Slices of `items`, saying how far the work is once it takes more than a moment."""
    last = time.monotonic()
    for start in range(0, len(items), size):
        if time.monotonic() - last > _SECONDS_BETWEEN_MESSAGES:
            log.info("%s: %d of %d", doing, start, len(items))
            last = time.monotonic()
        yield items[start : start + size]
