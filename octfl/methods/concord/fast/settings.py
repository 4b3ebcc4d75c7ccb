"""The settings of `concord-fast`."""

from pydantic import Field, ValidationInfo, field_validator

from octfl.federation.settings import PrivacySettings
from octfl.methods.label_check.settings import LabelCheckSettings


class FastSettings(PrivacySettings, LabelCheckSettings):
    """The settings of the label check and of differential privacy. No network is trained."""

    use_unlabelled: bool = Field(
        True,
        description="Refit the model with [unlabelled scans](../concepts/concord.md#unlabelled-scans) too. "
        "A private run never does.",
    )

    @field_validator("use_unlabelled")
    @classmethod
    def _not_if_private(cls, wanted: bool, info: ValidationInfo) -> bool:
        return wanted and info.data.get("epsilon") is None

    @property
    def planned_rounds(self) -> int:
        return 1

    def dimensions(self) -> dict[str, int]:
        sizes = super().dimensions()
        return sizes | {"check_features": sizes["check_inputs"] - 1}
