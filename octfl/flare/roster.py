"""What the server's own process and a job's coordinator tell each other, in two files of the job's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from octfl.flare.names import META_KEY
from octfl.storage.files import write_atomic

_STANDINGS, _PROGRESS = "octfl-sites.json", "octfl-progress.json"


class Standing(BaseModel):
    """One site's place in a job, as the server sees it.

    Attributes:
        process: A number that changes whenever the site's job process is lost.
        why: The reason that the site cannot answer, or None if it can.
        expected: Whether that reason is likely to pass in a moment.
    """

    process: int
    why: str | None
    expected: bool


class Progress(BaseModel):
    """Where a job's run stands. Round 0 is the work before training, and the one after the last is the closing.

    Attributes:
        left_out: The sites that could not join the run, and why.
        begun: Whether this job has taken the run up. One that finds another job at work on it never does.
    """

    run: str | None = None
    round: int = 0
    rounds: int = 0
    sites: list[str] = []
    waiting_for: list[str] = []
    disconnected: list[str] = []
    missing: dict[str, str] = {}
    missed_before: dict[str, str] = {}
    left_out: dict[str, str] = {}
    begun: bool = False
    ended: bool = False

    def for_next_job(self) -> "Progress":
        """What still holds when another job goes on with the run."""
        return Progress(**self.model_dump(include={"run", "round", "rounds", "sites", "left_out"}))


class Resumption(BaseModel):
    """What `job resume` notes in the new job's metadata: the run's first job, and how far the run had come."""

    first_job: str
    progress: Progress

    @staticmethod
    def of(meta: Mapping[str, Any]) -> "Resumption | None":
        """The note in a job's metadata, if it has one."""
        note = (meta.get("custom_props") or {}).get(META_KEY)
        return Resumption.model_validate(note) if note else None


_BY_SITE = TypeAdapter(dict[str, Standing])


def write_standings(folder: Path, standings: dict[str, Standing]) -> None:
    """Tell the coordinator about the sites."""
    write_atomic(folder / _STANDINGS, _BY_SITE.dump_json(standings))


def is_supervised(folder: Path) -> bool:
    """Whether the server looks after this job's sites. NVFlare's simulator does not."""
    return (folder / _STANDINGS).exists()


def read_standings(folder: Path) -> dict[str, Standing]:
    """The server's latest word on the sites, which is empty until the job has started everywhere."""
    return _BY_SITE.validate_json((folder / _STANDINGS).read_bytes())


def write_progress(folder: Path, progress: Progress) -> None:
    """Tell the server about the run."""
    write_atomic(folder / _PROGRESS, progress.model_dump_json())


def read_progress(folder: Path) -> Progress | None:
    """The coordinator's latest word on the run, if it has given one."""
    path = folder / _PROGRESS
    return Progress.model_validate_json(path.read_bytes()) if path.exists() else None
