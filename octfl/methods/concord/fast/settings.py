"""The settings of `concord-fast`."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from octfl.federation.privacy.accounting import DELTA
from octfl.methods.label_check.settings import LabelCheckSettings
from octfl.storage.validation import PARTIAL


class FastSettings(LabelCheckSettings):
    """The label check's settings. No network is trained, so those of training have no effect."""

    rounds: int = Field(1, ge=1, description="Rounds of training.")
    epsilon: float | None = Field(
        None,
        ge=0.01,
        le=200,
        description="Makes the run [differentially private](differential-privacy.md). It needs `classes`.",
    )
    delta: float | None = Field(None, ge=1e-12, le=0.01, description="The δ of a private run. Unset: 0.00001.")
    use_unlabelled: bool = Field(
        False, description="Refit the model with [unlabelled scans](unlabelled.md) too. A private run never does."
    )

    @field_validator("use_unlabelled")
    @classmethod
    def _not_if_private(cls, wanted: bool, about: ValidationInfo) -> bool:
        return wanted and about.data.get("epsilon") is None

    @field_validator("rounds", "mahalanobis_head")
    @classmethod
    def _fixed(cls, _: object, about: ValidationInfo) -> object:
        return cls.model_fields[about.field_name or ""].default

    @model_validator(mode="after")
    def _can_be_private(self, about: ValidationInfo) -> Self:
        if about.context is PARTIAL:
            return self
        if self.epsilon is None and self.delta is not None:
            raise ValueError("'delta' alone does not make a run private. Set 'epsilon' too")
        if self.epsilon is not None and self.classes is None:
            raise ValueError("in a private run the sites do not name their classes. List them in 'classes'")
        if self.epsilon is not None and self.holdback:
            raise ValueError("in a private run no site's score can leave. Drop 'holdback', and use a central test set")
        return self

    @classmethod
    def _recommended(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return super()._recommended(given) | {"use_unlabelled": given.get("epsilon") is None}

    @classmethod
    def _given_in_vain(cls, given: Mapping[str, Any]) -> set[str]:
        private = given.get("use_unlabelled") and given.get("epsilon") is not None
        return super()._given_in_vain(given) | ({"use_unlabelled"} if private else set())

    @property
    def privacy_budget(self) -> tuple[float, float] | None:
        return None if self.epsilon is None else (self.epsilon, self.delta or DELTA)

    def dimensions(self) -> dict[str, int]:
        sizes = super().dimensions()
        return sizes | {"check_features": sizes["check_inputs"] - 1}

    @property
    def network(self) -> str:
        return self.check_backbone
