"""The `octfl` command, with a stopwatch on every forward and backward pass.

Prints the share of the rounds after the first that went to anything else: batches, augmentation, the loss, Adam,
copies, messages, averaging and checkpoints. Run it on the local engine with `threads` set to every core, so that sites
go one at a time and no site's overhead hides behind another's pass.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch

from octfl.cli import main as run_octfl
from octfl.common.progress import log
from octfl.models.backbones import Classifier


class Stopwatch(logging.Filter):
    """Adds up the time in passes, and notes it and the clock whenever octfl reports a round's end."""

    def __init__(self) -> None:
        super().__init__()
        self.in_passes = 0.0
        self.laps: list[tuple[float, float]] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("Round "):
            self.laps.append((time.perf_counter(), self.in_passes))
        return True

    @staticmethod
    def _now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, counted as a pass."""

        def timed(*arguments: Any, **options: Any) -> Any:
            began = self._now()
            result = function(*arguments, **options)
            self.in_passes += self._now() - began
            return result

        return timed


def main() -> None:
    """Run the command in this process's arguments."""
    watch = Stopwatch()
    log.addFilter(watch)
    with (
        patch.object(Classifier, "outputs", watch.timing(Classifier.outputs)),
        patch.object(torch.Tensor, "backward", watch.timing(torch.Tensor.backward)),
        suppress(SystemExit),
    ):
        run_octfl()
    (began, before), (ended, after) = watch.laps[0], watch.laps[-1]
    print("outside passes", 1 - (after - before) / (ended - began))


if __name__ == "__main__":
    main()
