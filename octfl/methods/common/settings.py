"""The recipe by which every built-in method fine-tunes a network."""

from typing import Any

from pydantic import Field

from octfl.federation.settings import TrainingSettings, is_frozen

_LEAST_SHARE_OF_LEARNING_RATE = 0.1


def _pretrained(settings: dict[str, Any]) -> bool:
    """Random weights have no features worth keeping, so the defaults that protect features do not apply to them."""
    return settings.get("weights") != "none"


def has_pretrained_features(settings: dict[str, Any]) -> bool:
    """Whether the layer under the head is pretrained. On a frozen trunk it starts at random."""
    return _pretrained(settings) and not is_frozen(settings)


class RecipeSettings(TrainingSettings):
    """The settings of training, with the recipe's defaults and a learning rate that decays."""

    rounds: int = Field(12, ge=1, description="Rounds of training.")
    image_size: int = Field(112, ge=32, le=1024, description="The side of the network's input, in pixels.")
    frozen_stages: int = Field(
        default_factory=lambda settings: 1 if _pretrained(settings) else 0,
        ge=0,
        le=2,
        description="How many of the backbone's first stages are frozen. With `weights: none` the default is 0.",
    )
    rate_decay: float = Field(
        default_factory=lambda settings: 0.85 if has_pretrained_features(settings) else 1,
        gt=0,
        le=1,
        description="Each round multiplies the learning rate by this, down to a tenth of the first. With "
        "`weights: none` or on a frozen trunk, the default is 1.",
    )

    def learning_rate_in(self, round_number: int) -> float:
        return self.learning_rate * max(self.rate_decay ** max(round_number - 1, 0), _LEAST_SHARE_OF_LEARNING_RATE)


class HeadFirstSettings(RecipeSettings):
    """The recipe of a method whose model has a linear head, which can be fitted before training."""

    closed_form_head: bool = Field(
        default_factory=has_pretrained_features,
        description="Start from a head fitted to the backbone's features, unless `weights` brings one. The default is "
        "`false` with `weights: none`, on a frozen trunk, for `spectral-pruning`, and before a published Stage I.",
    )

    def dimensions(self) -> dict[str, int]:
        sizes = super().dimensions()
        return sizes | {"head_inputs": sizes["features"] + 1}
