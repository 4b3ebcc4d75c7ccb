"""A site's saved state for one run. It can be a round ahead of the coordinator, so it keeps two rounds."""

from pathlib import Path
from typing import Any

from octfl.audit.entries import Head
from octfl.audit.log import BrokenLog
from octfl.federation.protocol.records import Record, read_record, write_record
from octfl.storage.versions import Version


class SavedRound(Record):
    """One saved round: the log's head when it began, and the method's memory after its latest step."""

    began: tuple[int, str]
    memory: dict[str, dict[str, Any]]


class SiteRounds:
    """The saved rounds of one run, in the files `STATE/runs/RUN/round-N.safetensors`."""

    def __init__(self, state: Path, run: str) -> None:
        self._folder = state / "runs" / run

    def _path(self, number: int) -> Path:
        return self._folder / f"round-{number}.safetensors"

    def _before(self, number: int) -> list[int]:
        numbers = (int(path.stem.removeprefix("round-")) for path in self._folder.glob("round-*.safetensors"))
        return sorted(n for n in numbers if n < number)

    def _read(self, number: int) -> SavedRound:
        try:
            return read_record(self._path(number), SavedRound, Version.SITE_ROUND)
        except ValueError as error:
            raise BrokenLog(f"{self._path(number)} is damaged. Restore it, or start a new run.") from error

    def enter(self, number: int) -> tuple[Head | None, dict[str, dict[str, Any]]]:
        """Enter a round. Returns the log's head if the round was begun before, and the memory that it starts from."""
        earlier = self._before(number)
        for stale in earlier[:-1]:
            self._path(stale).unlink()
        began = Head(*self._read(number).began) if self._path(number).exists() else None
        return began, self._read(earlier[-1]).memory if earlier else {}

    def forget(self, number: int) -> None:
        """Drop the closing round, so that a longer run's round of that number is not taken for a repeat."""
        self._path(number).unlink()

    def save(self, number: int, began: Head, memory: dict[str, dict[str, Any]]) -> None:
        """Store the round, atomically."""
        write_record(self._path(number), SavedRound(began=began, memory=memory), Version.SITE_ROUND)
