"""Reading a run's folder back. It needs neither the checkpoint nor PyTorch, so a downloaded run will do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from octfl.errors import InputError
from octfl.files import read_mapping
from octfl.reporting.lines import read_lines
from octfl.versions import Version

SUMMARY, PROGRESS, REPORT = "summary.json", "progress.json", "report.html"
CONFIG, METRICS, HEADS = "config.yaml", "metrics.jsonl", "audit-heads.jsonl"
_IN_A_DOWNLOAD = (".", "run", "workspace/run")
ModelT = TypeVar("ModelT", bound=BaseModel)


class Scores(BaseModel):
    """A model's scores. Those of held-back scans come with their counts."""

    accuracy: float
    macro_f1: float
    samples: int = 0
    confusion: list[list[int]] = []


class Estimate(BaseModel):
    """A measure and its 95% interval, which needs two patients."""

    value: float
    low: float | None
    high: float | None


class ClassScores(BaseModel):
    """One class against the rest."""

    samples: int
    patients: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    auroc: Estimate | None


class Detail(BaseModel):
    """The final model on the central test set."""

    samples: int
    patients: int
    accuracy: Estimate
    classes: dict[str, ClassScores]


class SiteSummary(BaseModel):
    """What became of one site."""

    samples: int
    verdict: Literal["clean", "noisy", "undetermined"] | None
    edits: int
    proposals: int = 0
    suspects: int = 0
    reason: str | None = None
    evidence: dict[str, Any] | None = None
    held_back: Scores | None = None


class Absence(BaseModel):
    """A site was left out of a round."""

    round: int
    site: str
    reason: str


class Truth(BaseModel):
    """A simulation's edits, scored against the true labels."""

    noisy_sites: list[str]
    wrong: int
    corrected: int
    precision: float | None


class Stage(BaseModel):
    """The work before the first round, or after the last."""

    edits: dict[str, int] = {}
    measures: dict[str, Any] = {}


class Summary(BaseModel):
    """`summary.json`, or `progress.json` of an unfinished run."""

    run: str
    method: str
    about: str = ""
    engine: str
    classes: list[str]
    rounds_completed: int
    rounds_planned: int | None = None
    sites: dict[str, SiteSummary]
    test: Scores | None
    test_confusion: list[list[int]] | None = None
    test_detail: Detail | None = None
    held_back: dict[str, Scores | None] | None = None
    opening: Stage = Stage()
    closing: Stage = Stage()
    missing: list[Absence] = []
    notes: list[str] = []
    truth: Truth | None = None

    @model_validator(mode="after")
    def _tables_fit(self) -> "Summary":
        held_back = [site.held_back.confusion for site in self.sites.values() if site.held_back]
        for table in filter(None, [self.test_confusion, *held_back]):
            if {len(table), *map(len, table)} != {len(self.classes)}:
                raise ValueError("a table does not fit the classes")
        return self

    def with_verdict(self, verdict: str | None) -> list[str]:
        """The sites that have it."""
        return [name for name, site in self.sites.items() if site.verdict == verdict]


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
    length: int
    hash: str
    labels: str


@dataclass(frozen=True)
class StoredRun:
    """All that the report draws on. `heads` holds each site's latest."""

    folder: Path
    finished: bool
    summary: Summary
    settings: dict[str, Any]
    rounds: list[Round]
    heads: dict[str, Head]


def _checked(kind: type[ModelT], content: object, path: Path) -> ModelT:
    try:
        return kind.model_validate(content)
    except ValidationError as errors:
        place = ".".join(map(str, errors.errors()[0]["loc"])) or "its tables"
        raise InputError(f"{path} is damaged at {place}. Restore it, or download the run again.") from None


def _lines(kind: type[ModelT], path: Path, newest: int) -> list[ModelT]:
    return [_checked(kind, line, path) for line in read_lines(path, newest)] if path.exists() else []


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
        summary=_checked(Summary, read_mapping(path, Version.SUMMARY), path),
        settings=read_mapping(folder / CONFIG, Version.SETTINGS) if (folder / CONFIG).exists() else {},
        rounds=_lines(Round, folder / METRICS, Version.METRICS),
        heads={head.site: head for head in _lines(Head, folder / HEADS, Version.AUDIT_HEADS)},
    )
