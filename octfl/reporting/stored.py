"""Reading a run's folder back. It needs neither the checkpoint nor PyTorch, so a downloaded run will do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from octfl.common.errors import InputError
from octfl.evaluation.scores import Scores
from octfl.reporting.lines import read_lines
from octfl.reporting.summary import Summary
from octfl.storage.files import read_mapping
from octfl.storage.versions import Version

SUMMARY = "summary.json"
PROGRESS = "progress.json"
REPORT = "report.html"
TABLES = "tables"
FIGURES = "figures"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
HEADS = "audit-heads.jsonl"
INTERRUPTIONS = "interruptions.jsonl"
RUN_LOCK = ".simulation.lock"
_IN_A_DOWNLOAD = (".", "run", "workspace/run")
ModelT = TypeVar("ModelT", bound=BaseModel)


class Round(BaseModel):
    """A line of `metrics.jsonl`. A method's own measures are its extra fields."""

    model_config = ConfigDict(extra="allow")

    round: int
    seconds: float
    edits: dict[str, int] = {}
    missing: dict[str, str] = {}
    test: Scores | None = None
    held_back: dict[str, Scores | None] | None = None
    loss: float | None = None
    site_loss: dict[str, float | None] = {}
    site_share: dict[str, float] = {}
    relabelled: Any = None


class Head(BaseModel):
    """A line of `audit-heads.jsonl`."""

    round: int
    site: str
    length: int | None
    hash: str
    labels: str | None


class Interruption(BaseModel):
    """A line of `interruptions.jsonl`: the round that a run stopped in, and the time that it was resumed."""

    round: int
    resumed: str


@dataclass(frozen=True)
class StoredRun:
    """The contents of a run's folder that the report uses. `heads` holds each site's latest audit head."""

    folder: Path
    finished: bool
    summary: Summary
    settings: dict[str, Any]
    rounds: list[Round]
    heads: dict[str, Head]
    interruptions: list[Interruption]


def _checked(kind: type[ModelT], content: object, path: Path) -> ModelT:
    try:
        return kind.model_validate(content)
    except ValidationError as errors:
        place = ".".join(map(str, errors.errors()[0]["loc"])) or "its tables"
        raise InputError(f"{path} is damaged at {place}. Restore it, or download the run again.") from None


def _lines(kind: type[ModelT], path: Path, newest: int) -> list[ModelT]:
    return [_checked(kind, line, path) for line in read_lines(path, newest)] if path.exists() else []


def read_summary(path: Path) -> Summary:
    """Read a `summary.json` or `progress.json`."""
    return _checked(Summary, read_mapping(path, Version.SUMMARY), path)


def read_run(run: Path) -> StoredRun:
    """Read a run's folder, or the run inside a job's download."""
    paths = (run / inside / name for inside in _IN_A_DOWNLOAD for name in (SUMMARY, PROGRESS))
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        raise InputError(
            f"{run} has no {SUMMARY} or {PROGRESS}. Give the folder of a run that has begun, or of a downloaded job."
        )
    folder = path.parent
    return StoredRun(
        folder=folder,
        finished=path.name == SUMMARY,
        summary=read_summary(path),
        settings=read_mapping(folder / CONFIG, Version.SETTINGS) if (folder / CONFIG).exists() else {},
        rounds=_lines(Round, folder / METRICS, Version.METRICS),
        heads={head.site: head for head in _lines(Head, folder / HEADS, Version.AUDIT_HEADS)},
        interruptions=_lines(Interruption, folder / INTERRUPTIONS, Version.INTERRUPTIONS),
    )
