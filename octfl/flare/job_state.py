"""The state that the NVFlare server and a job's coordinator share, through two files in the job's folder.

They are separate processes. The server writes each site's status, and the coordinator writes the run's progress.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from octfl.flare.names import META_KEY
from octfl.storage.files import write_atomic

_SITES_FILE = "octfl-sites.json"
_PROGRESS_FILE = "octfl-progress.json"


class SiteStatus(BaseModel):
    """One site's status in a job, as the server sees it.

    Attributes:
        process: A counter that rises whenever the site's job process is lost.
        absence: The reason that the site cannot answer, or None if it can.
        transient: Whether the absence is likely to end within seconds.
    """

    process: int
    absence: str | None
    transient: bool


class Progress(BaseModel):
    """A run's progress, which the server also stores in the job's metadata.

    Attributes:
        round: 0 before training, and `rounds` + 1 during the closing step.
        waiting_for: The sites whose reply is pending.
        missing: The sites that are out of this round, and why.
        missed_before: The sites that missed the previous round, and why.
        left_out: The sites that could not join the run, and why.
        begun: Whether this job has started work on the run. It never does if another job holds the run's lock.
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
        """The part of the progress that carries over to a job that resumes the run."""
        return Progress(run=self.run, round=self.round, rounds=self.rounds, sites=self.sites, left_out=self.left_out)


class Resumption(BaseModel):
    """What `octfl job resume` stores in the new job's metadata: the run's first job, and its progress so far."""

    first_job: str
    progress: Progress

    @staticmethod
    def from_meta(meta: Mapping[str, Any]) -> "Resumption | None":
        """Read it from a job's metadata. None if the job resumes no other."""
        stored = (meta.get("custom_props") or {}).get(META_KEY)
        return Resumption.model_validate(stored) if stored else None


_STATUS_BY_SITE = TypeAdapter(dict[str, SiteStatus])


def write_site_statuses(job_folder: Path, statuses: dict[str, SiteStatus]) -> None:
    """Publish the sites' statuses to the coordinator."""
    write_atomic(job_folder / _SITES_FILE, _STATUS_BY_SITE.dump_json(statuses))


def read_site_statuses(job_folder: Path) -> dict[str, SiteStatus]:
    """Read the sites' latest statuses. There are none until the job has started at the sites."""
    return _STATUS_BY_SITE.validate_json((job_folder / _SITES_FILE).read_bytes())


def is_supervised(job_folder: Path) -> bool:
    """Whether a server's `Supervisor` monitors this job. NVFlare's simulator has none."""
    return (job_folder / _SITES_FILE).exists()


def write_progress(job_folder: Path, progress: Progress) -> None:
    """Publish the run's progress to the server."""
    write_atomic(job_folder / _PROGRESS_FILE, progress.model_dump_json())


def read_progress(job_folder: Path) -> Progress | None:
    """Read the run's latest progress. None until the coordinator has published it."""
    path = job_folder / _PROGRESS_FILE
    return Progress.model_validate_json(path.read_bytes()) if path.exists() else None
