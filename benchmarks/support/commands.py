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

import torch

from benchmarks.support.results import Row
from benchmarks.support.usage import usage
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


def devices() -> list[str]:
    """Where this machine can time a network."""
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@contextmanager
def timed_environment(cache: Path, device: str) -> Iterator[None]:
    """Give the processes that start in the block this checkout, that cache and device, and no limit on threads."""
    with patch.dict(os.environ, OCTFL_CACHE=str(cache), PYTHONPATH=str(_CHECKOUT)):
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for limit in _THREAD_LIMITS:  # they would slow only the baseline, since octfl sets its own threads
            os.environ.pop(limit, None)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile its modules anew
        yield


def run_module(command: list[str], scratch: Path, cache: Path, device: str, timeout: float = _TIMEOUT_SECONDS) -> Row:
    """Run `python -m COMMAND` with that cache, and return its `usage`. Its output goes to `output.log` in `scratch`."""
    mark = secrets.token_hex(16)
    with timed_environment(cache, device):
        environment = marked_environment(mark, Path(sys.executable))
    try:
        # The output goes to a file because a worker that lingers would hold a pipe open.
        with (scratch / "output.log").open("wb") as output, usage() as used:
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
        return used
    finally:
        stop_marked(mark, grace=0)
