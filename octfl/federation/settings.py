"""The settings that every method has."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from octfl.common.text import two_spellings
from octfl.data.records import Preparation
from octfl.storage.validation import Names, Strict, listed

RUN_ID = r"^[0-9A-Za-z][0-9A-Za-z-]{0,63}$"
DEVICE = r"^(auto|cpu|cuda(:\d+)?)$"
OPERATIONAL = {"device", "threads", "gpus", "deadline", "min_sites", "resume_from", "keep_messages"}
"""The settings that may change when a run resumes."""
BUILT_IN = {"weights": ("imagenet", "none"), "public_data": ("synthetic",)}
"""The sections of `coordinator.yaml` that give names to paths, and the names that need no entry there."""


TimmName = Annotated[str, Field(pattern=r"^timm:[a-z0-9_.]+$")]
Augmentation = Literal["flip", "shift", "rotate", "zoom", "gain", "gamma", "speckle", "blur"]
Augmentations = Annotated[list[Augmentation], BeforeValidator(listed)]


class Settings(Strict):
    """The settings that every method has. A method adds its own in a subclass.

    Jobs and requests leave out every setting that has its default, so a default never changes once it is released.
    """

    model_config = ConfigDict(validate_default=True)  # an absent setting has the type of a given one

    classes: Names | None = Field(None, description="The classes, in order. Unset: all that the sites hold, sorted.")
    backbone: (
        Literal["resnet18-lite", "resnet18", "squeezenet1_1", "shufflenet_v2_x1_0", "regnet_y_400mf"] | TimmName
    ) = Field(
        "resnet18-lite",
        description="`resnet18-lite`, `resnet18`, `squeezenet1_1`, `shufflenet_v2_x1_0`, `regnet_y_400mf`, or "
        "`timm:NAME` with a file of weights.",
    )
    weights: str = Field(
        "imagenet",
        description="`imagenet`, `none`, a file, or an earlier run's model: its path, or in a job its name in "
        "`coordinator.yaml`.",
    )
    prepare: Literal["retina", "retina-mm", "paper"] = Field(
        "retina",
        description="`retina` blanks white wedges, flattens and crops. `retina-mm` sizes that crop by DICOM's pixel "
        "spacing. `paper` only resizes.",
    )
    image_size: int = Field(80, ge=32, le=1024, description="The side of the network's input, in pixels.")
    augment: Augmentations = Field(
        ["flip"], description="Any of flip, shift, rotate, zoom, gain, gamma, speckle and blur, in the order given."
    )
    rounds: int = Field(20, ge=1, description="Rounds of training.")
    local_epochs: int = Field(1, ge=1, description="Passes over a site's scans in each round.")
    batch_size: int = Field(16, ge=2, description="The most scans in one step.")
    optimiser: Literal["adam", "sgd"] = Field(
        "adam", description="`adam`, or `sgd` with momentum 0.9. It starts afresh in each round."
    )
    learning_rate: float = Field(1e-3, gt=0, description="Of the optimiser.")
    weight_decay: float = Field(5e-4, ge=0, description="Of the optimiser.")
    clip_norm: float | None = Field(None, gt=0, description="The longest gradient. Unset: no limit.")
    frozen_stages: int = Field(
        0, ge=0, le=2, description="How many of the backbone's first stages keep their weights and batch statistics."
    )
    mahalanobis_head: bool = Field(
        False, description="Close by replacing the head with FedGRC's, and leave a personal one at each site."
    )
    head_ridge: float = Field(0.1, gt=0, description="That head's ridge, as a share of the mean variance.")
    personal_scans: float = Field(
        64, gt=0, description="With this many scans of a class, a personal head goes halfway to the site's own mean."
    )
    seed: int = Field(0, ge=0, lt=2**53, description="Every random stream derives from it.")
    trusted_sites: Names = Field([], description="Sites whose labels count as clean whatever the evidence.")
    holdback: float = Field(0, ge=0, le=0.5, description="The share of each site's patients kept for evaluation.")
    evaluate_every: int = Field(1, ge=1, description="Rounds between evaluations. The last round is always scored.")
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
    secure_aggregation: Literal[True, False, "auto"] = Field(
        "auto",
        description="Whether the coordinator sees only [sums over the sites](what-leaves.md#secure-aggregation). "
        "`auto`: if the method and every site can, and `min_sites` comes to 3 or more.",
    )
    keep_messages: bool = Field(False, description="Each site keeps what it sends, byte for byte, in `STATE/outbox/`.")
    resume_from: str | None = Field(None, pattern=RUN_ID, description="In a job: the id of the run to continue.")

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes is not None and (len(set(classes)) < max(len(classes), 2) or two_spellings(classes)):
            raise ValueError("it must list at least two classes, each once")
        return classes

    @classmethod
    def _recommended(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """What a new run takes in place of a frozen default, unless the `given` settings say otherwise."""
        return {}

    @classmethod
    def _unused(cls) -> set[str]:
        """The settings that are accepted, and do nothing."""
        return set()

    @classmethod
    def _given_in_vain(cls, given: Mapping[str, Any]) -> set[str]:
        """Those of the `given` settings that deserve a notice for doing nothing."""
        return {key for key in cls._unused() & given.keys() if given[key] != cls.model_fields[key].default}

    @property
    def network(self) -> str:
        """The name of the network that the run's model is made of."""
        return self.backbone

    @property
    def privacy_budget(self) -> tuple[float, float] | None:
        """The ε and δ of a differentially private run."""
        return None

    def quorum(self, sites: int) -> int:
        """The fewest of a run's sites that must answer in a round."""
        return self.min_sites or (sites if self.privacy_budget else sites // 2 + 1)

    def _for_sites(self) -> dict[str, Any]:
        """The settings that a request carries. Secure aggregation is the coordinator's to decide, and to add."""
        return self.model_dump(exclude_defaults=True, exclude={"secure_aggregation"})

    def local_names(self, section: str) -> dict[str, str]:
        """The settings that name something which only the coordinator can find, under `section` of its own file."""
        return {k: v for k, v in self if k.endswith(section) and v not in BUILT_IN[section]}

    def dimensions(self) -> dict[str, int]:
        """The sizes that replies may declare their shapes in."""
        from octfl.models.backbones import POOLED_STAGES  # checking settings must not load PyTorch
        from octfl.models.weights import stage_widths

        widths = stage_widths(self.backbone, self.image_size)
        return {
            "classes": len(self.classes or []),
            "features": widths[-1],
            "stages": POOLED_STAGES,
            "pooled": sum(widths),
        }

    @property
    def preparation(self) -> Preparation:
        """The preparation of scans for the network."""
        return Preparation(self.prepare, self.image_size)
