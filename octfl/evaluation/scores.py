"""The types of a model's scores, as a run's summary stores them."""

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
    """A model's accuracy and each class's scores, with intervals."""

    samples: int
    patients: int
    accuracy: Estimate
    classes: dict[str, ClassScores]
