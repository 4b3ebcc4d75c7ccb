"""Each round's metrics as TensorBoard events. Only the coordinator writes them, from replies that passed the gate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.summary import Writer

from octfl.federation.privacy.gate import leaves


class TensorBoardWriter:
    """A writer of `RUN/tensorboard`. It flushes each round, so that a running TensorBoard shows it."""

    def __init__(self, folder: Path) -> None:
        self._writer = Writer(str(folder / "tensorboard"))

    def add(self, line: Mapping[str, Any]) -> None:
        """Write the numbers of one line of `metrics.jsonl`."""
        for name, value in leaves(dict(line)):
            if isinstance(value, int | float) and name != "round" and ".confusion." not in name:
                self._writer.add_scalar(name.replace(".", "/"), value, line["round"])
        self._writer.flush()

    def close(self) -> None:
        """Stop the writer's thread."""
        self._writer.close()
