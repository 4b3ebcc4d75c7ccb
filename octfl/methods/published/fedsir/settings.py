"""The settings and schedules of the FedSIR family."""

import math
from typing import Any

from pydantic import Field

from octfl.federation.settings import is_frozen
from octfl.methods.common.schedules import gaussian_ramp
from octfl.methods.common.settings import has_pretrained_features
from octfl.methods.settings import JudgingSettings

_CLOSED_FORM_HEAD = JudgingSettings.model_fields["closed_form_head"].description


def _as_published(settings: dict[str, Any]) -> bool:
    """Whether the defaults are the published values: for the published test, on a network that is fine-tuned."""
    return settings.get("identify") == "published" and not is_frozen(settings)


class StageOneSettings(JudgingSettings):
    """The settings of Stage I, which finds the noisy sites."""

    closed_form_head: bool = Field(False, description=_CLOSED_FORM_HEAD)
    stage1_epochs: int = Field(5, ge=1, description="Epochs that each site trains alone in Stage I.")
    stage1_learning_rate: float | None = Field(
        None,
        gt=0,
        description="Learning rate in Stage I. Unset: 0.1 over the median site's number of steps, kept between "
        "5e-5 and 1e-3.",
    )
    stage1_weight_decay: float = Field(
        # The published decay suits the published rate. At the rate of `stage1_rate` it spoils the features.
        default_factory=lambda settings: 5e-2 if _as_published(settings) else 5e-4,
        ge=0,
        description="Weight decay in Stage I. With `identify: published` on a CNN, the default is 0.05.",
    )

    def stage1_rate(self, scans: float) -> float:
        """Stage I's learning rate. The published 5e-5 suits thousands of scans per site; fewer need more."""
        steps = self.stage1_epochs * math.ceil(scans / self.batch_size)
        return self.stage1_learning_rate or min(max(0.1 / steps, 5e-5), 1e-3)


class FedSirSettings(StageOneSettings):
    """FedSIR's settings: Stage I's, and Stage II's with a switch for each of the paper's ablations."""

    closed_form_head: bool = Field(
        default_factory=lambda settings: has_pretrained_features(settings) and not _as_published(settings),
        description=_CLOSED_FORM_HEAD,
    )
    principal_rank: int | None = Field(
        3, ge=1, description="How many of a class's directions come before its residual ones. `null`: as published."
    )
    full_residual: bool = Field(
        default_factory=lambda settings: not _as_published(settings),
        description="Measure a residual in all but the class's principal directions, pooled over the clean sites, and "
        "not in the next 12. With `identify: published` on a CNN, the default is `false`.",
    )
    relabel_margin: float | None = Field(
        default_factory=lambda settings: 0 if _as_published(settings) else None,
        ge=0,
        lt=1,
        description="The share by which a scan's least residual must lie below the next to settle its label. With "
        "`identify: published` on a CNN, the default is 0.",
    )
    reference_confidence: float | None = Field(
        default_factory=lambda settings: 0.8 if settings.get("relabel_margin") is None else None,
        gt=0.5,
        lt=1,
        description="The probability that the reference model must give a class to settle a scan in it. More gives "
        "fewer and surer edits. With any `relabel_margin`, even 0, the default is `null`: the model is not asked.",
    )
    relabel: bool = Field(True, description="Relabel the noisy sites' scans at each fifth of the run.")
    distill: bool = Field(True, description="Distil from the global model on scans whose label is unsettled.")
    logit_adjust: bool = Field(True, description="Adjust the logits by each site's class shares.")
    distance_aware: bool = Field(True, description="Give less weight to noisy sites far from every clean model.")


def relabel_rounds(rounds: int) -> set[int]:
    """The rounds, counted from 0, before which labels are refreshed: each fifth of the run."""
    return {round(rounds * fifth / 5) for fifth in range(1, 5)} - {0, rounds}


def distillation_weight(t: float, rounds: int) -> float:
    """The weight of distillation, which ramps up to 0.2 between 2% and 49% of the run."""
    return 0.2 * gaussian_ramp((100 * t / rounds - 2) / 47)
