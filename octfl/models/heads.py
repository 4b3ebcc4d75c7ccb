"""The heads, which turn pooled features into logits. The names in a model's weights show which head it has."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn import functional

HEAD = "head."


class MahalanobisHead(nn.Module):
    """The head that picks the nearest class mean under one covariance: a linear map of the last stages' features."""

    discriminants: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("discriminants", torch.zeros(classes, features))
        self.register_buffer("offsets", torch.zeros(classes))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(features.device.type, enabled=False):  # its large terms nearly cancel
            return functional.linear(features, self.discriminants, self.offsets)


class PrototypeHead(nn.Module):
    """The head that compares unit-length embeddings with one prototype per class, already divided by τ."""

    prototypes: torch.Tensor

    def __init__(self, features: int, classes: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(features, width)
        self.register_buffer("prototypes", torch.zeros(classes, width))

    def embed(self, features: torch.Tensor) -> torch.Tensor:
        """Project features to embeddings of unit length, (B, width)."""
        return functional.normalize(self.projection(features).float(), dim=1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.embed(features), self.prototypes)


class Projector(nn.Sequential):
    """The projection head of contrastive pre-training, which stands in for the classifying one."""

    def __init__(self, features: int) -> None:
        super().__init__(nn.Linear(features, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 128))


def head_name(weights: Mapping[str, object]) -> str:
    """The kind of head that `weights` have: `linear`, `mahalanobis`, `prototypes`, `projector` or `ridge`."""
    marks = {"discriminants": "mahalanobis", "prototypes": "prototypes", "0.weight": "projector", "inverse": "ridge"}
    return next((name for mark, name in marks.items() if HEAD + mark in weights), "linear")


def head_for(weights: Mapping[str, np.ndarray], features: int, pooled: int, classes: int) -> nn.Module:
    """An untrained head that `weights` fit. `pooled` is the width of the last stages together."""
    match head_name(weights):
        case "mahalanobis":
            return MahalanobisHead(pooled, classes)
        case "prototypes":
            return PrototypeHead(features, classes, weights[HEAD + "prototypes"].shape[1])
        case "projector":
            return Projector(features)
    return nn.Linear(features, classes)


def with_head(weights: Mapping[str, np.ndarray], head: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The backbone of `weights` under another head, whose tensors are named as in its own module."""
    body = {name: array for name, array in weights.items() if not name.startswith(HEAD)}
    return body | {HEAD + name: array for name, array in head.items()}


def head_of(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The head's tensors, named as `with_head` takes them."""
    return {name.removeprefix(HEAD): array for name, array in weights.items() if name.startswith(HEAD)}
