"""Faster starts and ends of processes that load large libraries."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would search PyTorch and MONAI many times over while they load."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > 100_000 and not gc.get_freeze_count():
            gc.freeze()  # these two calls move what was loaded to the oldest generation, without a search
            gc.unfreeze()
        gc.enable()


def exit_without_collecting() -> None:
    """Skip the garbage collection of every loaded library when this process ends. NVFlare waits for a job's to end."""
    atexit.register(gc.freeze)
