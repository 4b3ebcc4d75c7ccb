"""The settings of `concord-fast`."""

from pydantic import Field, ValidationInfo, field_validator

from octfl.methods.label_check.settings import LabelCheckSettings


class FastSettings(LabelCheckSettings):
    """The label check's settings. No network is trained, so those of training have no effect."""

    rounds: int = Field(1, ge=1, description="Rounds of training.")

    @field_validator("rounds", "mahalanobis_head")
    @classmethod
    def _fixed(cls, _: object, about: ValidationInfo) -> object:
        return cls.model_fields[about.field_name or ""].default

    @property
    def _network(self) -> str:
        return self.check_backbone
