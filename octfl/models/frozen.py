"""Models whose encoder is a frozen trunk, named `frozen:TRUNK`. Only the rest of such a model is trained."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from octfl.models.backbones import Classifier
from octfl.models.heads import LinearHead, with_head
from octfl.models.trunks import feature_count, new_trunk, pool_all

FROZEN = "frozen:"
_TRUNK = "trunk."
"""The prefix of the trunk's tensors among a model's weights."""


class FrozenClassifier(Classifier):
    """A trunk and a head, for images as `BAND` prepares them."""

    def __init__(self, backbone: str, classes: int) -> None:
        name = backbone.removeprefix(FROZEN)
        super().__init__(classes, widths=(feature_count(name),))
        self.trunk = new_trunk(name)
        self.head = LinearHead(self.widths[-1], classes)

    def freeze(self, stages: int) -> None:
        """Freeze the whole trunk, whatever `stages` says."""
        self.trunk.requires_grad_(False).eval()

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.trunk(images)

    def read(self, maps: list[torch.Tensor]) -> torch.Tensor:
        return pool_all(maps)


def with_trunk(trunk: Mapping[str, np.ndarray], trainable: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A whole model's weights, from the two parts that `split_trunk` gives."""
    return {_TRUNK + name: array for name, array in trunk.items()} | dict(trainable)


def split_trunk(weights: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The frozen trunk's tensors, named as in its own module, and the trainable ones. The first may be empty."""
    trunk = {name.removeprefix(_TRUNK): array for name, array in weights.items() if name.startswith(_TRUNK)}
    trainable = {name: array for name, array in weights.items() if not name.startswith(_TRUNK)}
    return trunk, trainable


def frozen_model_weights(trunk: Mapping[str, np.ndarray], head: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """A whole model's weights, from a trunk's and a head's. The head's are stored as float32."""
    tensors = {name: np.ascontiguousarray(values, dtype=np.float32) for name, values in head.items()}
    return with_trunk(trunk, with_head({}, tensors))
