"""Measuring whole commands, each in a process of its own."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from octfl.flare.processes import marked_environment, stop_marked

OCTFL = str(Path(sys.executable).with_name("octfl"))
_CHECKOUT = Path(__file__).parents[2].absolute()
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_TIMEOUT_SECONDS = 7200
# A child's ru_maxrss starts from its parent's, so the command reports its own peak. This needs Linux.
_WITH_PEAK_MEMORY = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
from octfl.cli import main
main()
"""


def octfl_cost(command: str, folder: Path, status: int = 0) -> dict[str, float]:
    """Run an `octfl` command in `folder`, with its cache there, and return its seconds and peak memory."""
    environment = os.environ | {"OCTFL_CACHE": str(folder / "cache")}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _WITH_PEAK_MEMORY, *command.split()],
        cwd=folder,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    seconds = time.perf_counter() - began
    if done.returncode != status:
        sys.exit(done.stderr)
    peak_kib = int(done.stderr.split()[-1])
    return {"seconds": round(seconds, 2), "peak_mib": round(peak_kib / 1024)}


@contextmanager
def timed_environment(cache: Path) -> Iterator[None]:
    """Give the processes that start in the block this checkout, that cache, no GPU and no limit on threads."""
    with patch.dict(os.environ, OCTFL_CACHE=str(cache), PYTHONPATH=str(_CHECKOUT), CUDA_VISIBLE_DEVICES=""):
        for limit in _THREAD_LIMITS:  # they would slow only the baseline, since octfl sets its own threads
            os.environ.pop(limit, None)
        yield


def run_module(command: list[str], scratch: Path, cache: Path, timeout: float = _TIMEOUT_SECONDS) -> float:
    """Time `python -m COMMAND` on the CPU with that cache. Its output goes to `output.log` in `scratch`."""
    mark = secrets.token_hex(16)
    with timed_environment(cache):
        environment = marked_environment(mark, Path(sys.executable))
    began = time.monotonic()
    try:
        with (scratch / "output.log").open("wb") as output:  # a worker that lingers would hold a pipe open
            subprocess.run(
                [sys.executable, "-m", *command],
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=timeout,
                check=True,
            )
        return round(time.monotonic() - began, 1)
    finally:
        stop_marked(mark, grace=0)


def cold_seconds(command: list[str], scratch: Path) -> float:
    """Time `run_module` from a cold cache."""
    return run_module(command, scratch, scratch / "cache")
