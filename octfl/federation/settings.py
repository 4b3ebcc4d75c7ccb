"""The parts that a method's settings are composed of: those of any run, of training, and of differential privacy."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from octfl.common.text import two_spellings
from octfl.data.class_map import ClassMap, ClassMapSetting
from octfl.data.records import BAND, Preparation
from octfl.federation.privacy.accounting import DELTA
from octfl.storage.validation import PARTIAL, Names, Strict, flag, listed

RUN_ID = r"^[0-9A-Za-z][0-9A-Za-z-]{0,63}$"
DEVICE = r"^(auto|cpu|cuda(:\d+)?)$"
OPERATIONAL = {"device", "threads", "gpus", "deadline", "min_sites", "resume_from", "keep_messages"}
"""The settings that may change when a run resumes."""
MAX_COLUMNS = 8
"""The most columns that a job may report subgroups by."""
BUILT_IN = {"weights": ("imagenet", "none"), "public_data": ("synthetic",)}
"""The sections of `coordinator.yaml` that give names to paths, and the names that need no entry there."""


TimmName = Annotated[str, Field(pattern=r"^timm:[a-z0-9_.]+$")]
FrozenName = Annotated[str, Field(pattern=r"^frozen:(dinov2-small|resnet18-lite|timm:[a-z0-9_.]+)$")]
Augmentation = Literal["flip", "shift", "rotate", "zoom", "gain", "gamma", "speckle", "blur"]
Augmentations = Annotated[list[Augmentation], BeforeValidator(listed)]


class RunSettings(Strict):
    """The settings that every method has. A method's own class inherits from each part that it uses."""

    model_config = ConfigDict(validate_default=True)  # an absent setting has the type of a given one

    classes: Names | None = Field(None, description="The classes, in order. Unset: all that the sites hold, sorted.")
    class_map: ClassMapSetting = Field(
        {},
        description="[Harmonises the sites' labels](../how-to/lead/classes.md). `{NO: NORMAL}` renames or merges, "
        "`{AMD: [CNV, DRUSEN]}` means one of these, and `{ERM: null}` leaves those scans out.",
    )
    seed: int = Field(0, ge=0, lt=2**53, description="The random seed, from which every random choice derives.")
    trusted_sites: Names = Field([], description="Sites whose labels count as clean whatever the evidence.")
    holdback: float = Field(
        0, ge=0, le=0.5, description="The share of patients that a site without its own split locks as a test set."
    )
    device: str = Field("auto", pattern=DEVICE, description="`auto`, `cpu` or `cuda:N`. A site's own choice wins.")
    threads: int | None = Field(None, ge=1, description="CPU threads per site. Unset: its share of the cores.")
    gpus: int = Field(0, ge=0, description="GPUs that a job asks NVFlare to reserve at each site.")
    deadline: float = Field(
        7200, gt=0, description="Seconds that a site has to answer one request; for the first, at least 600."
    )
    min_sites: int | None = Field(
        None,
        ge=1,
        description="The run fails when fewer sites answer in a round. Unset: more than half, or in a private run all.",
    )
    secure_aggregation: Annotated[Literal[True, False, "auto"], BeforeValidator(flag)] = Field(
        "auto",
        description="Whether the coordinator sees only [sums over the sites]"
        "(../concepts/what-leaves.md#secure-aggregation): `true`, `false`, or `auto` for whenever "
        "the method allows it and `min_sites` comes to 2 or more. "
        "The sums of the label check and of any ridge fit are always masked.",
    )
    keep_messages: bool = Field(False, description="Each site keeps what it sends, byte for byte, in `STATE/outbox/`.")
    resume_from: str | None = Field(None, pattern=RUN_ID, description="In a job: the id of the run to continue.")

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes is not None and (len(set(classes)) < max(len(classes), 2) or two_spellings(classes)):
            raise ValueError("it must list at least two classes, each once")
        return classes

    @field_validator("class_map")
    @classmethod
    def _unambiguous(cls, class_map: ClassMapSetting) -> ClassMapSetting:
        ClassMap(class_map).check()
        return class_map

    @property
    def mapping(self) -> ClassMap:
        """Which of the run's classes each of the sites' labels stands for."""
        return ClassMap(self.class_map)

    @property
    def network(self) -> str:
        """The name of the network that the run's model is made of. The part that brings a network names it."""
        raise NotImplementedError

    @property
    def preparation(self) -> Preparation:
        """The preparation of scans for that network."""
        return BAND

    @property
    def planned_rounds(self) -> int:
        """The number of rounds that follow the method's `start`."""
        return 0

    @property
    def tuning_share(self) -> float:
        """The share of the training patients that is left out of the fit, for the threshold for referral."""
        return 0

    @property
    def privacy_budget(self) -> tuple[float, float] | None:
        """The ε and δ of a differentially private run."""
        return None

    def quorum(self, sites: int) -> int:
        """The fewest of a run's sites that must answer in a round."""
        return self.min_sites or (sites if self.privacy_budget else sites // 2 + 1)

    def local_names(self, section: str) -> dict[str, str]:
        """The settings that name something which only the coordinator can find, under `section` of its own file."""
        return {key: value for key, value in self if key.endswith(section) and value not in BUILT_IN[section]}

    def dimensions(self) -> dict[str, int]:
        """The sizes that replies may declare their shapes in."""
        return {"classes": len(self.classes or [])}


class StudySettings(RunSettings):
    """The settings of a method whose model is scored."""

    referable: Names = Field(
        [], description="The classes that need [referral](../how-to/lead/evaluation.md#referral). None: no threshold."
    )
    target_sensitivity: float = Field(
        0.95, gt=0, lt=1, description="The sensitivity for which the threshold for referral is chosen."
    )
    subgroups: Names = Field(
        [],
        max_length=MAX_COLUMNS,
        description="The columns to [report scores by](../how-to/lead/evaluation.md#subgroups), if a site allows it.",
    )


def is_frozen(settings: dict[str, Any]) -> bool:
    """Whether the settings so far name a frozen trunk as the backbone, on which some defaults depend."""
    return str(settings.get("backbone")).startswith("frozen:")


class TrainingSettings(StudySettings):
    """The settings of a method that trains a network. A method adds its own in a subclass."""

    backbone: (
        Literal["resnet18-lite", "resnet18", "squeezenet1_1", "shufflenet_v2_x1_0", "regnet_y_400mf"]
        | TimmName
        | FrozenName
    ) = Field(
        "resnet18-lite",
        description="The network to train: `resnet18-lite`, `resnet18`, `squeezenet1_1`, `shufflenet_v2_x1_0`, "
        "`regnet_y_400mf`, or `timm:NAME` with a file of weights. `frozen:dinov2-small` and `frozen:timm:NAME` train "
        "[small layers on a frozen trunk](../concepts/methods.md#on-a-frozen-trunk).",
    )
    weights: str = Field(
        "imagenet",
        description="The initial weights: `imagenet`, `none`, a file, or an earlier run's model. Give its path, or in "
        "a job its name in `coordinator.yaml`.",
    )
    prepare: Literal["retina", "retina-mm", "paper"] = Field(
        "retina",
        description="Preprocessing. `retina` blanks white wedges, flattens and crops. `retina-mm` sizes that crop by "
        "DICOM's pixel spacing. `paper` only resizes.",
    )
    image_size: int = Field(80, ge=32, le=1024, description="The side of the network's input, in pixels.")
    augment: Augmentations = Field(
        ["flip"], description="Augmentations, in order: any of flip, shift, rotate, zoom, gain, gamma, speckle, blur."
    )
    rounds: int = Field(20, ge=1, description="Rounds of training.")
    local_epochs: int = Field(1, ge=1, description="Passes over a site's scans in each round.")
    batch_size: int = Field(
        default_factory=lambda settings: 32 if is_frozen(settings) else 16,
        ge=2,
        description="The most scans in one training step. On a frozen trunk the default is 32.",
    )
    optimiser: Literal["adam", "sgd"] = Field(
        "adam", description="`adam`, or `sgd` with momentum 0.9. It starts afresh in each round."
    )
    learning_rate: float = Field(1e-3, gt=0, description="Learning rate for local training.")
    weight_decay: float = Field(5e-4, ge=0, description="Weight decay for local training.")
    clip_norm: float | None = Field(None, gt=0, description="Gradients are clipped to this norm. Unset: no clipping.")
    frozen_stages: int = Field(
        0, ge=0, le=2, description="How many of the backbone's first stages keep their weights and batch statistics."
    )
    mahalanobis_head: bool = Field(
        False,
        description="After training, replace the head with FedGRC's Mahalanobis head, and leave a personal one at "
        "each site.",
    )
    head_ridge: float = Field(
        0.1, gt=0, description="Regularisation of the Mahalanobis head, as a share of the mean variance."
    )
    personal_scans: float = Field(
        64, gt=0, description="With this many scans of a class, a personal head goes halfway to the site's own mean."
    )
    threshold_share: float = Field(
        0.15,
        gt=0,
        le=0.5,
        description="With `referable`, the share of training patients set aside to choose the threshold on.",
    )
    evaluate_every: int = Field(1, ge=1, description="Rounds between evaluations. The last round is always scored.")

    @property
    def network(self) -> str:
        return self.backbone

    @property
    def on_frozen_trunk(self) -> bool:
        """Whether only small layers are trained, on a frozen trunk's features."""
        return is_frozen({"backbone": self.backbone})

    @property
    def preparation(self) -> Preparation:
        return BAND if self.on_frozen_trunk else Preparation(self.prepare, self.image_size)

    def learning_rate_in(self, round_number: int) -> float:
        """The learning rate of a round, counted from 1."""
        return self.learning_rate

    def view_augmentations(self) -> list[list[Augmentation]]:
        """The augmentations of each view of a scan whose features are cached, on a frozen trunk."""
        return []

    @property
    def planned_rounds(self) -> int:
        return self.rounds

    @property
    def tuning_share(self) -> float:
        return self.threshold_share if self.referable else 0

    def dimensions(self) -> dict[str, int]:
        from octfl.models.trunks import feature_count  # checking settings must not load PyTorch
        from octfl.models.weights import stage_widths

        widths = stage_widths(self.backbone, self.image_size)
        sizes = super().dimensions() | {"features": widths[-1], "stages": len(widths), "pooled": sum(widths)}
        if self.on_frozen_trunk:
            sizes["trunk_features"] = feature_count(self.backbone.removeprefix("frozen:"))
        return sizes


Settings = TrainingSettings
"""The name by which `octfl.extend` offers the settings of a run and of training."""


class PrivacySettings(StudySettings):
    """The settings of a method that can be differentially private."""

    epsilon: float | None = Field(
        None,
        ge=0.01,
        le=200,
        description="Makes the run [differentially private](../concepts/differential-privacy.md). It needs `classes`.",
    )
    delta: float | None = Field(None, ge=1e-12, le=0.01, description="The δ of a private run. Unset: 0.00001.")

    @model_validator(mode="after")
    def _can_be_private(self, info: ValidationInfo) -> Self:
        if info.context is PARTIAL:
            return self
        if self.epsilon is None and self.delta is not None:
            raise ValueError("'delta' alone does not make a run private. Set 'epsilon' too")
        if self.epsilon is not None and self.classes is None:
            raise ValueError("in a private run the sites do not name their classes. List them in 'classes'")
        if self.epsilon is not None and self.holdback:
            raise ValueError("in a private run no site's score can leave. Drop 'holdback', and use a central test set")
        if self.epsilon is not None and (self.referable or self.subgroups):
            raise ValueError("in a private run no site's score can leave. Drop 'referable' and 'subgroups'")
        return self

    @property
    def privacy_budget(self) -> tuple[float, float] | None:
        return None if self.epsilon is None else (self.epsilon, self.delta or DELTA)
