"""Sites that share a machine take turns when they outnumber its cores.

With two threads each on two cores, a round then took 2.0 s instead of 4.1 s.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from octfl.storage.files import usable_cores


@contextmanager
def turn(folder: Path | None, threads: int) -> Iterator[None]:
    """Wait for a turn among the processes that name the same folder. Without a folder, go at once."""
    if folder is None:
        yield
        return
    # Turns come in no order, so one-thread sites get spare ones: else a large site could be left to run alone.
    slots = 2 * usable_cores() if threads == 1 else max(1, usable_cores() // threads)
    while True:
        for slot in range(slots):
            try:
                held = FileLock(folder / f"turn-{slot}.lock").acquire(blocking=False)
            except Timeout:
                continue
            with held:
                yield
            return
        time.sleep(0.05)
