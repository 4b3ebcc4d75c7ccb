"""The types of a model's scores, as a run's summary stores them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Scores(BaseModel):
    """The scores that a confusion matrix gives. Those of held-back scans come with their counts."""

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
    """The scores of one class against the rest."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    samples: int
    patients: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    auc: Estimate | None = Field(validation_alias="auroc", serialization_alias="auroc")


class DetailedScores(BaseModel):
    """A model's accuracy and each class's scores, with intervals. `eyes` of the `samples` are whole volumes or eyes."""

    samples: int
    eyes: int = 0
    patients: int
    accuracy: Estimate
    classes: dict[str, ClassScores]


Basis = Literal["held_back", "external", "left_out", "no_record"]
"""Why a model had not seen a site's cases: they were held back, it was not trained there, or each was left out.

A site with `no_record` of which patients the model saw scores none.
"""


class Gain(BaseModel):
    """A site's agreement with its labels: of a fit to it alone, to all sites, and to all sites but it."""

    samples: int
    alone: float
    federated: float
    left_out: float


class Comparison(BaseModel):
    """A second model's scores on the same cases, and the first model's measures minus the second's."""

    scores: dict[str, Any]
    differences: dict[str, Any]


class Evaluation(BaseModel):
    """A model's scores at the sites. Each set of scores has the keys of `octfl evaluate --json`.

    Attributes:
        subgroups: By column, and then by value.
        bases: The basis of each site that took part, even if its own scores are withheld.
        models: For the job `evaluate`, the run of each model.
    """

    pooled: dict[str, Any] | None
    sites: dict[str, dict[str, Any]]
    subgroups: dict[str, dict[str, dict[str, Any]]]
    bases: dict[str, Basis]
    comparison: Comparison | None = None
    models: list[str] = []
    notes: list[str] = []
