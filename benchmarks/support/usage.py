"""The time, processor time and memory of whatever this process's descendants do in a block."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_SAMPLE_SECONDS = 0.2
_MIB = 2**20


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


class _Sampler:
    """Each descendant's processor time when it was last seen, and the largest resident size of any."""

    def __init__(self) -> None:
        self.cpu_seconds: dict[psutil.Process, float] = {}
        self.peak_bytes = 0

    def sample(self) -> None:
        own = psutil.Process()
        self.cpu_seconds[own] = time.process_time()
        for process in own.children(recursive=True):
            with suppress(psutil.Error):
                times = process.cpu_times()
                self.cpu_seconds[process] = times.user + times.system
                self.peak_bytes = max(self.peak_bytes, process.memory_info().rss)

    def sample_until(self, done: threading.Event) -> None:
        while not done.wait(_SAMPLE_SECONDS):
            self.sample()


@contextmanager
def usage() -> Iterator[dict[str, float]]:
    """Yield a mapping that is filled when the block ends.

    `other_cores` is the mean number of cores that other programs kept busy. Unless near 0, it distorts `seconds`.
    """
    result: dict[str, float] = {}
    sampler = _Sampler()
    sampler.sample()
    cpu_before = sum(sampler.cpu_seconds.values())
    busy_before = _busy_seconds()
    done = threading.Event()
    thread = threading.Thread(target=sampler.sample_until, args=[done])
    began = time.monotonic()
    thread.start()
    try:
        yield result
    finally:
        done.set()
        seconds = time.monotonic() - began
        thread.join()
    sampler.sample()
    cpu_seconds = sum(sampler.cpu_seconds.values()) - cpu_before
    result["seconds"] = round(seconds, 1)
    result["cpu_seconds"] = round(cpu_seconds, 1)
    result["other_cores"] = round(max(0, _busy_seconds() - busy_before - cpu_seconds) / seconds, 2)
    result["peak_mib"] = sampler.peak_bytes // _MIB
