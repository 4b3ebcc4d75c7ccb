"""The settings of the label check, and of the methods that are built on it."""

from pydantic import Field

from octfl.federation.settings import RunSettings
from octfl.methods.common.settings import HeadFirstSettings


class CheckSettings(RunSettings):
    """The settings of the label check."""

    check_backbone: str = Field(
        "dinov2-small",
        pattern=r"^(dinov2-small|resnet18-lite|timm:[a-z0-9_.]+)$",
        description="The check's frozen trunk: `dinov2-small`, `resnet18-lite`, or `timm:NAME` with a file of weights.",
    )
    check_weights: str = Field(
        "imagenet",
        description="The weights of `check_backbone`: `imagenet` for its published ones, or a file. Give its path, or "
        "in a job its name in `coordinator.yaml`.",
    )
    healthy_class: str | None = Field(
        None, description="The class that means no finding. Unset: one named normal, healthy, control or NO."
    )
    min_evidence: float = Field(
        5,
        gt=0,
        description="To flag a site, label noise must raise the log-likelihood of its labels by this much. Values "
        "below 5 count as 5, or as up to 9 in a small federation.",
    )
    min_noise_rate: float = Field(
        0.04, ge=0, lt=1, description="To flag a site, its estimated share of wrong labels must reach this too."
    )

    @property
    def network(self) -> str:
        return f"frozen:{self.check_backbone}"

    def dimensions(self) -> dict[str, int]:
        from octfl.models.trunks import feature_count  # checking settings must not load PyTorch

        return super().dimensions() | {"check_inputs": feature_count(self.check_backbone) + 1}


class ConcordSettings(CheckSettings):
    """The settings of the methods that edit labels from the check."""

    min_confidence: float = Field(
        0.7, ge=0.5, le=1, description="The probability that another class needs before a label changes to it."
    )


class LabelCheckSettings(ConcordSettings):
    """The settings of `label-check`, which trains nothing."""


class FineTuningSettings(HeadFirstSettings, ConcordSettings):
    """The settings of `concord`: those of the check, and of the fine-tuning that follows it."""

    prior_weight: float = Field(
        0.5, ge=0, le=1, description="How far the model favours common classes: 0 not at all, 1 by their full shares."
    )
