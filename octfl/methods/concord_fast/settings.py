"""The settings of `concord-fast`."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from octfl.methods.label_check.settings import LabelCheckSettings

_OF_TRAINING = (
    "rounds backbone weights prepare image_size augment local_epochs batch_size optimiser learning_rate weight_decay "
    "clip_norm frozen_stages mahalanobis_head"
)


class FastSettings(LabelCheckSettings):
    """The label check's settings. No network is trained, so those of training have no effect."""

    rounds: int = Field(1, ge=1, description="Rounds of training.")

    @field_validator("rounds", "mahalanobis_head")
    @classmethod
    def _fixed(cls, _: object, about: ValidationInfo) -> object:
        return cls.model_fields[about.field_name or ""].default

    @classmethod
    def _without_effect(cls, given: Mapping[str, Any]) -> set[str]:
        changed = {key for key in _OF_TRAINING.split() if key in given and given[key] != cls.model_fields[key].default}
        return super()._without_effect(given) | changed

    @property
    def _network(self) -> str:
        return self.check_backbone
