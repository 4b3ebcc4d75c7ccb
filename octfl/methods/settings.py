"""The settings of the methods. They are kept apart from the methods' code so that checking them needs no PyTorch.

Those of the label check and of the FedSIR family are in those packages' own `settings.py`.
"""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from octfl.federation.settings import Augmentation, Augmentations, TrainingSettings, is_frozen
from octfl.methods.common.settings import HeadFirstSettings, RecipeSettings
from octfl.methods.label_check.settings import CheckSettings

_EXTRA_AUGMENT = "Augmentations that the second view of a scan gets besides `augment`."
_STRONG: list[Augmentation] = ["shift", "zoom", "rotate", "gain", "gamma", "speckle", "blur"]
_PSEUDO_CONFIDENCE = "The probability that a prediction needs to serve as a pseudo-label."


def _by_current_name(identify: object) -> object:
    return "published" if identify == "spectral" else identify


class _IdentifySettings(CheckSettings):
    """A part of its own, so that `identify` comes before the defaults of training that depend on it."""

    identify: Annotated[Literal["confirmed", "published"], BeforeValidator(_by_current_name)] = Field(
        "confirmed",
        description="How noisy sites are found. `confirmed`: by the label check. `published`, or `spectral`: by the "
        "method's own test, which may flag a site even when every label is right.",
    )


class JudgingSettings(HeadFirstSettings, _IdentifySettings):
    """The settings of a method that judges sites."""

    @property
    def judges_as_published(self) -> bool:
        """Whether the method's own test finds the noisy sites, in place of the label check."""
        return self.identify == "published"


class FedProxSettings(HeadFirstSettings):
    """FedProx's settings: the weight of the proximal term."""

    proximal: float = Field(
        0.2, ge=0, description="μ: the loss adds μ/2 times the squared distance from the global model."
    )


class SceSettings(HeadFirstSettings):
    """SCE's settings: the weights of cross entropy and its reverse."""

    forward_weight: float = Field(0.1, ge=0, description="α: weight of cross entropy.")
    reverse_weight: float = Field(1.0, ge=0, description="β: weight of reverse cross entropy.")


class TwoViewSettings(HeadFirstSettings):
    """The settings of methods whose second view of a scan is more strongly augmented than the first."""

    extra_augment: Augmentations = Field(
        default_factory=lambda settings: _STRONG if is_frozen(settings) else [],
        description=f"{_EXTRA_AUGMENT} On a frozen trunk, `fedgrc` and `tabasco` have the default of `fedrg`.",
    )
    cached_views: int = Field(
        2, ge=0, le=8, description="On a frozen trunk: the augmented views of each scan whose features are cached."
    )

    def view_augmentations(self) -> list[list[Augmentation]]:
        return [[*self.augment, *self.extra_augment]] * self.cached_views


class FedLsrSettings(TwoViewSettings):
    """FedLSR's settings: the terms of self-regularisation."""

    extra_augment: Augmentations = Field(["rotate"], description=_EXTRA_AUGMENT)
    variant: Literal["code", "paper"] = Field(
        "code", description="Which loss to use: that of the authors' `code`, or of their `paper`."
    )
    consistency_weight: float = Field(
        0.4, ge=0, description="γ: weight of the two views' disagreement, after its ramp."
    )
    confidence_weight: float = Field(0.6, ge=0, description="Weight of the predictions' entropy.")


class StrongViewSettings(TwoViewSettings):
    """The settings of methods whose second view takes every augmentation."""

    extra_augment: Augmentations = Field(_STRONG, description=_EXTRA_AUGMENT)


class SageSettings(StrongViewSettings):
    """SAGE's settings: which predictions serve as targets, and how much they count."""

    pseudo_confidence: float = Field(0.95, gt=0, le=1, description=_PSEUDO_CONFIDENCE)
    pseudo_weight: float = Field(1, ge=0, description="λ_u: weight of the loss on scans without a label.")
    unlabelled_ratio: int = Field(2, ge=1, description="μ: the unlabelled scans in a step, for each labelled one.")


class FedRgSettings(StrongViewSettings):
    """FedRG's settings: pre-training, and the terms of the loss that follows it."""

    pretraining_share: float = Field(0.3, gt=0, lt=1, description="The share of the rounds that train without labels.")
    pretraining_rate: float = Field(1e-4, gt=0, description="Learning rate of the rounds without labels.")
    robust_weight: float = Field(0.4, ge=0, description="λ_s: weight of symmetric cross entropy, on every scan.")
    flagged_weight: float = Field(
        1.0, ge=0, description="λ_n: weight of the flagged scans' loss through the transition matrix."
    )
    transition_rate: float = Field(0.01, gt=0, description="Learning rate of the transition matrix.")
    reference_scoring: bool = Field(False, description="Score scans as the authors' code does, which flags many more.")


class TabascoSettings(TwoViewSettings):
    """TABASCO's settings: the terms of semi-supervised training."""

    unlabelled_weight: float = Field(
        2.5, ge=0, description="λ_u, per class: weight of the loss on scans without a label."
    )
    mix_alpha: float = Field(4, ge=0, description="Scans are mixed by a share drawn from Beta(α, α). 0: no mixing.")


class FedGrcSettings(TwoViewSettings):
    """FedGRC's settings: the weights of the consensus terms. The Mahalanobis head is on by default."""

    mahalanobis_head: bool = Field(True, description=TrainingSettings.model_fields["mahalanobis_head"].description)
    direction_weight: float = Field(1, ge=0, description="λ_dir: weight of the contrastive and the direction terms.")
    length_weight: float = Field(1, ge=0, description="λ_rad: weight of the term on the features' lengths.")


class CafedclSettings(RecipeSettings):
    """CAFedCL's settings: the embedding, the confidence, the regularisers and the generator."""

    embedding_size: int = Field(32, ge=2, description="The width of the prototypes; at least the number of classes.")
    half_confidence: float = Field(
        32, gt=0, description="n0: this many scans of a class give a confidence of one half."
    )
    uncertainty_weight: float = Field(1, ge=0, description="β: how fast confidence falls with the model's errors.")
    alignment_weight: float = Field(
        0.5, ge=0, description="Weight of the pull of a site's prototypes to the shared ones."
    )
    margin_weight: float = Field(1, ge=0, description="Weight of the push between prototypes closer than `margin`.")
    margin: float = Field(
        1, ge=0, le=2, description="The least distance wanted between two prototypes, which are unit vectors."
    )
    tail_augmentation: bool = Field(False, description="Top up each site's rare classes with scans from a generator.")
    generator_steps: int = Field(600, ge=1, description="Training steps of the generator, once per run.")

    @model_validator(mode="after")
    def _generator_has_images(self) -> Self:
        if self.tail_augmentation and self.on_frozen_trunk:
            raise ValueError("'tail_augmentation' generates images, and a frozen trunk trains on features. Turn it off")
        return self

    def dimensions(self) -> dict[str, int]:
        return super().dimensions() | {"embedding": self.embedding_size}


class RoflSettings(HeadFirstSettings):
    """RoFL's settings: the share of scans to drop, and the weights of the extra terms."""

    forget_rate: float = Field(0.2, ge=0, lt=1, description="τ: the share of a site's scans dropped for a large loss.")
    forget_by_class: bool = Field(True, description="Drop that share of each class, and not of the site as a whole.")
    warm_up_share: float = Field(
        0.5, gt=0, lt=1, description="The share of the rounds before pseudo-labels begin and τ is reached."
    )
    entropy_weight: float = Field(0.8, ge=0, description="Weight of the predictions' entropy.")
    centroid_weight: float = Field(
        0, ge=0, description="Weight of a scan's squared distance from its class's centroid."
    )


class FedCorrSettings(JudgingSettings):
    """FedCorr's settings: the thresholds of relabelling, and the weight of the proximal term."""

    relabel_confidence: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="θ: the probability that a prediction needs to become the label. Unset: 0.5; 0.75 for two classes.",
    )
    relabel_share: float = Field(
        0.5, gt=0, le=1, description="The share of the high-loss scans that Stage 1 may relabel."
    )
    clean_limit: float = Field(
        0.1, ge=0, description="The highest estimated noise rate with which a site joins Stage 2."
    )
    noise_pull: float = Field(
        5, ge=0, description="Weight of the proximal term, multiplied by the site's estimated noise rate."
    )

    def threshold(self) -> float:
        """θ for this run's classes."""
        return self.relabel_confidence or (0.75 if len(self.classes or []) == 2 else 0.5)


class FedNoRoSettings(JudgingSettings):
    """FedNoRo's settings: the weight of distillation."""

    teacher_weight: float = Field(
        0.8, ge=0, le=1, description="λ: distillation's share of a noisy site's loss, at most."
    )


class FedElcSettings(JudgingSettings):
    """FedELC's settings: how the soft labels are learnt."""

    given_weight: float = Field(0.2, ge=0, description="α: how firmly a learnt label is held to the given one.")
    sharpness_weight: float = Field(0.2, ge=0, description="β: weight of the predictions' entropy.")
    label_rate: float = Field(15.625, ge=0, description="η: the learning rate of the labels.")


class FedNedSettings(JudgingSettings):
    """FedNed's settings: the coordinator's pool of scans, the thresholds, and negative distillation."""

    public_data: str = Field(
        "synthetic",
        description="`synthetic`, or a folder of other scans: its path, or in a job its name in `coordinator.yaml`.",
    )
    uncertainty_limit: float = Field(
        1.2, ge=1, description="A site's model is left out if its uncertainty passes this many times the mean."
    )
    pseudo_confidence: float = Field(0.95, gt=0, le=1, description=_PSEUDO_CONFIDENCE)
    negative_steps: int = Field(10, ge=0, description="Steps of negative distillation in each round.")
    negative_rate: float = Field(1e-4, gt=0, description="Learning rate of negative distillation.")
