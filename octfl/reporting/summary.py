"""The schema of `summary.json`. A run writes the file through it, and the report and the model card read it back."""

import json
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from octfl.data.holdings import StudyHoldings
from octfl.evaluation.scores import DetailedScores, Evaluation, Gain, Scores
from octfl.reporting.wording import unit_of

Basis = Literal["held_back", "training", "left_out"]


class SiteScore(BaseModel):
    """The final model's agreement with one site's recorded labels and people's decisions, and never with edits.

    It is over `samples` scans or whole cases, and leaves out `withheld` more, or an unknown number if that is None.
    Classes that are too small to report have zeros in `confusion`, even where they count in `accuracy`.
    """

    basis: Basis
    accuracy: float
    samples: int
    withheld: int | None
    eyes: int = 0
    confusion: list[list[int]]

    @property
    def unit(self) -> str:
        """The plural noun for what was scored. `eyes` counts those among the withheld too."""
        return unit_of(self.samples + (self.withheld or 0), self.eyes)


class WorstSite(BaseModel):
    """The site whose own score is the lowest."""

    site: str
    accuracy: float
    basis: Basis


class SiteSummary(BaseModel):
    """One site's verdict, counts of labels and scores.

    In a private run, `samples` is its noised number of patients, and the counts of labels are None.
    """

    samples: int
    verdict: Literal["clean", "noisy", "undetermined"] | None
    flagged: bool = False
    edits: int | None
    proposals: int | None = 0
    suspects: int | None = 0
    reason: str | None = None
    evidence: dict[str, Any] | None = None
    held_back: Scores | None = None
    score: SiteScore | None = None
    gain: Gain | None = None
    patient_ids: bool = True


class Absence(BaseModel):
    """A round that a site missed, and the reason."""

    round: int
    site: str
    reason: str


class Truth(BaseModel):
    """A simulation's edits, scored against the true labels."""

    noisy_sites: list[str]
    wrong: int
    corrected: int
    recovery: float | None = None
    precision: float | None
    false_corrections: float | None = None


class Privacy(BaseModel):
    """Which protections were in force. `epsilon` and `delta` are None unless the run was differentially private."""

    secure_aggregation: bool
    epsilon: float | None
    delta: float | None
    epsilon_against_a_site: float | None = None
    """The weaker ε against one of the run's sites, which knows its own part of the noise."""
    small_groups_by: Literal["patients", "scans"] = "patients"
    """What the sites counted to decide that a group is too small to report."""


class Stage(BaseModel):
    """The edits and measures of the work before the first round, or after the last."""

    edits: dict[str, int] = {}
    measures: dict[str, Any] = {}


class Summary(BaseModel):
    """The content of `summary.json`, or of an unfinished run's `progress.json`."""

    run: str
    method: str
    about: str = ""
    engine: str
    classes: list[str]
    rounds_completed: int
    rounds_planned: int | None = None
    trains_in_rounds: bool = True
    sites: dict[str, SiteSummary]
    test: Scores | None
    test_confusion: list[list[int]] | None = None
    test_detail: DetailedScores | None = None
    test_referral: dict[str, Any] | None = None
    evaluation: Evaluation | None = None
    held_back: dict[str, Scores | None] | None = None
    worst_site: WorstSite | None = None
    opening: Stage = Stage()
    closing: Stage = Stage()
    missing: list[Absence] = []
    notes: list[str] = []
    test_overlap: list[str] = []
    """In a simulation, those of the notes that say what the test set shares with the sites. They qualify its scores."""
    privacy: Privacy
    truth: Truth | None = None
    inventory: StudyHoldings | None = None

    @model_validator(mode="after")
    def _matrices_fit(self) -> "Summary":
        tables = [self.test_confusion]
        for site in self.sites.values():
            tables += [scores.confusion for scores in (site.held_back, site.score) if scores]
        for table in filter(None, tables):
            if {len(table), *map(len, table)} != {len(self.classes)}:
                raise ValueError("a table does not fit the classes")
        return self

    @property
    def private(self) -> bool:
        """Whether the run was differentially private."""
        return bool(self.privacy.epsilon)

    @property
    def only_evaluates(self) -> bool:
        """Whether the run scored a stored model, and did nothing else."""
        return bool(self.evaluation and self.evaluation.models)

    @property
    def is_lone_check(self) -> bool:
        """Whether the run only checked one hospital's labels, on its own machine, as `octfl check` does."""
        return (self.method, self.engine, len(self.sites)) == ("label-check", "local", 1)

    def with_verdict(self, verdict: str | None) -> list[str]:
        """List the sites that have this verdict."""
        return [name for name, site in self.sites.items() if site.verdict == verdict]

    def as_json(self) -> dict[str, Any]:
        """Return the fields that were set, as plain values. A method's measure that is NaN becomes null."""
        text = json.dumps(self.model_dump(exclude_unset=True), default=lambda array: array.tolist())
        return json.loads(text, parse_constant=lambda _: None)
