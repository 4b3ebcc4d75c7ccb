"""Progress messages. They go to the `octfl` logger, which the command line sends to standard error."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

log = logging.getLogger("octfl")
T = TypeVar("T")
_SECONDS_BETWEEN_MESSAGES = 5


def in_batches(items: Sequence[T], size: int, doing: str) -> Iterator[Sequence[T]]:
    """Slices of `items`. Work that takes a while shows a progress bar on a terminal, and logs its progress."""
    from tqdm import tqdm  # only long work needs it

    shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    last_message = time.monotonic()
    with tqdm(desc=doing, total=len(items), unit="", delay=1, leave=False, disable=not shown) as bar:
        for start in range(0, len(items), size):
            if time.monotonic() - last_message > _SECONDS_BETWEEN_MESSAGES:
                log.info("%s: %d of %d", doing, start, len(items), extra={"has_bar": shown})
                last_message = time.monotonic()
            batch = items[start : start + size]
            yield batch
            bar.update(len(batch))


def lacks_bar(record: logging.LogRecord) -> bool:
    """A filter for the terminal's handler, which drops the messages that a progress bar shows already."""
    return not getattr(record, "has_bar", False)
