"""The settings of the label check, shared by every method that runs it."""

from pydantic import Field

from octfl.federation.settings import Settings


class CheckSettings(Settings):
    """Settings of the label check."""

    check_weights: str = Field(
        "imagenet",
        description="The frozen ResNet-18 of the check: `imagenet` or a file, given as for `weights`.",
    )
    min_evidence: float = Field(
        10,
        gt=0,
        description="A site is flagged only if a confusion table raises the log-likelihood by this much.",
    )
    min_noise_rate: float = Field(0.08, ge=0, lt=1, description="And only if its estimated noise rate exceeds this.")


class ConcordSettings(CheckSettings):
    """Settings of the methods that edit labels from the check."""

    min_confidence: float = Field(
        0.6,
        ge=0.5,
        le=1,
        description="The probability that another class needs before a label changes to it.",
    )
