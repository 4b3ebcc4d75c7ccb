"""The record of the times that a run stopped before its end and was resumed."""

from datetime import UTC, datetime
from pathlib import Path

from octfl.reporting.lines import read_lines, write_lines
from octfl.reporting.stored import INTERRUPTIONS, PROGRESS, Interruption
from octfl.storage.versions import Version


def note_interruption(folder: Path, number: int) -> None:
    """Record that the run goes on with round `number`, if an earlier process left it unfinished."""
    if (folder / PROGRESS).exists():
        path = folder / INTERRUPTIONS
        earlier = read_lines(path, Version.INTERRUPTIONS) if path.exists() else []
        stop = Interruption(round=number, resumed=datetime.now(UTC).isoformat(timespec="seconds"))
        write_lines(path, [*earlier, stop.model_dump()], Version.INTERRUPTIONS)
