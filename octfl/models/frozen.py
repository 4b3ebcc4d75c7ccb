"""Models whose encoder is a frozen trunk, named `frozen:TRUNK`. Only the rest of such a model is trained."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from octfl.models.backbones import Classifier
from octfl.models.heads import Head, LinearHead, LogisticHead, RidgeHead, with_head
from octfl.models.trunks import feature_count, new_trunk, pool_all

FROZEN = "frozen:"
LAYER_WIDTHS = (128,)
"""The widths of the small layers between a trunk's features and a trained head."""
_TRUNK = "trunk."
"""The prefix of the trunk's tensors among a model's weights."""


class _Layers(nn.ModuleList):
    """The small layers. Each is a stage of the model."""

    def __init__(self, backbone: str) -> None:
        widths = (feature_count(backbone.removeprefix(FROZEN)), *LAYER_WIDTHS)
        super().__init__(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))

    def forward(self, features: torch.Tensor) -> list[torch.Tensor]:
        """Each layer's output, from standardised features."""
        outputs = []
        for layer in self:
            features = layer(features).relu()
            outputs.append(features)
        return outputs


class FeatureClassifier(Classifier):
    """The part of a `LayeredClassifier` that is trained. In place of images it takes a batch of `Features`."""

    def __init__(self, backbone: str, classes: int) -> None:
        super().__init__(classes, LAYER_WIDTHS)
        self.stages = _Layers(backbone)
        self.head = LinearHead(self.widths[-1], classes)

    def freeze(self, stages: int) -> None:
        """Freeze nothing, whatever `stages` says: the first stages are the trunk's."""

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [output[:, :, None, None] for output in self.stages(images[:, 0])]

    def outputs(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = torch.cat(self.stages(images[:, 0])[-self.head.stages_read :], dim=1)  # there is nothing to pool
        return features, self.head(features).float()


class FrozenClassifier(Classifier):
    """A trunk and a head, for images as `BAND` prepares them."""

    def __init__(self, backbone: str, classes: int) -> None:
        name = backbone.removeprefix(FROZEN)
        super().__init__(classes, widths=(feature_count(name),))
        self.trunk = new_trunk(name)
        self.head = LinearHead(self.widths[-1], classes)

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.trunk(images)

    def read(self, maps: list[torch.Tensor]) -> torch.Tensor:
        return pool_all(maps)


class LayeredClassifier(FrozenClassifier):
    """A trunk, the mean and scale that standardise its features, small layers and a head."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, backbone: str, classes: int) -> None:
        super().__init__(backbone, classes)
        self.register_buffer("mean", torch.zeros(self.widths))
        self.register_buffer("scale", torch.ones(self.widths))
        self.widths = LAYER_WIDTHS
        self.stages = _Layers(backbone)
        self.head = LinearHead(self.widths[-1], classes)

    def read(self, maps: list[torch.Tensor]) -> torch.Tensor:
        outputs = self.stages((pool_all(maps) - self.mean) / self.scale)
        return torch.cat(outputs[-self.head.stages_read :], dim=1)


def frozen_classifier(backbone: str, classes: int, head: type[Head]) -> FrozenClassifier:
    """An untrained model of images, to put that kind of head on. Concord's heads read the trunk's own features."""
    if head in (RidgeHead, LogisticHead):
        return FrozenClassifier(backbone, classes)
    return LayeredClassifier(backbone, classes)


def has_trunk(weights: Mapping[str, np.ndarray]) -> bool:
    """Whether the weights include a frozen trunk's."""
    return any(name.startswith(_TRUNK) for name in weights)


def with_encoder(
    trunk: Mapping[str, np.ndarray], mean: np.ndarray, scale: np.ndarray, layers: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The weights of a `LayeredClassifier`, from those of its `FeatureClassifier`."""
    return with_trunk(trunk, {"mean": mean, "scale": scale, **layers})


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
