"""The settings of the label check, shared by every method that runs it."""

from pydantic import Field

from octfl.data.records import Preparation
from octfl.federation.settings import Settings


class CheckSettings(Settings):
    """Settings of the label check."""

    check_weights: str = Field(
        "imagenet", description="The frozen ResNet-18 of the check: `imagenet` or a file, given as for `weights`."
    )
    min_evidence: float = Field(
        10, gt=0, description="A site is flagged only if a confusion table raises the log-likelihood by this much."
    )
    min_noise_rate: float = Field(0.08, ge=0, lt=1, description="It also needs an estimated noise rate above this,")
    min_evidence_per_scan: float = Field(0.05, ge=0, description="or else this much evidence for each of its scans.")


class ConcordSettings(CheckSettings):
    """Settings of the methods that edit labels from the check."""

    min_confidence: float = Field(
        0.7, ge=0.5, le=1, description="The probability that another class needs before a label changes to it."
    )


class LabelCheckSettings(ConcordSettings):
    """The check alone, which needs no scan prepared for training."""

    @property
    def preparation(self) -> Preparation:
        from octfl.training.embedding import PREPARATION  # checking settings must not load PyTorch

        return PREPARATION
