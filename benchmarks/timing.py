"""Timing a whole command."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from octfl.flare.processes import marked_environment, stop_marked

_THREAD_CAPS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def run_timed(command: list[str], scratch: Path, device: str, timeout: float) -> tuple[float, str]:
    """The seconds that `python -m COMMAND` took, with its cache in `scratch`, and all that it printed."""
    paths = [str(Path(__file__).parents[1]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = marked_environment(scratch.name, Path(sys.executable)) | {
        "OCTFL_CACHE": str(scratch / "cache"),
        "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in paths),
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    for cap in _THREAD_CAPS:  # they would bind the usual script alone, since octfl sets its own threads
        environment.pop(cap, None)
    output, began = scratch / "output.log", time.monotonic()
    try:
        with output.open("wb") as file:  # not a pipe, which a worker that lingers would hold open
            run = partial(subprocess.run, stdin=subprocess.DEVNULL, stdout=file, stderr=file, check=True)
            run([sys.executable, "-m", *command], cwd=scratch, env=environment, timeout=timeout)
        return time.monotonic() - began, output.read_text(errors="replace")
    except subprocess.SubprocessError:
        for log in (*scratch.glob("run/nvflare.log"), output):
            print(log.read_text(errors="replace")[-2000:], file=sys.stderr)
        raise
    finally:
        stop_marked(scratch.name, grace=0)
