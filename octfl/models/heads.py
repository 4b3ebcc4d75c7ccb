"""The heads, which turn an encoder's pooled features into logits. Each kind of head states what it can do."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

HEAD = "head."
"""The prefix of the head's tensors among a model's weights."""
POOLED_STAGES = 3
DEFAULT_UNSURE_BELOW = 0.9

Shapes = Mapping[str, Sequence[int]]


class Head(nn.Module):
    """The base of every head.

    Attributes:
        kind: The head's name in `model.json` and in requests.
        description: One sentence for the model card.
        stages_read: How many of the encoder's last stages the head reads.
        classifies: Whether its outputs are the classes' logits.
        calibrated: Whether training calibrates its probabilities.
        has_thresholds: Whether training sets the thresholds for `unsure` and `unfamiliar`.
        warning: What anyone who reads its probabilities must know, if anything.
    """

    kind: ClassVar[str]
    description: ClassVar[str]
    stages_read: ClassVar[int] = 1
    classifies: ClassVar[bool] = True
    calibrated: ClassVar[bool] = False
    has_thresholds: ClassVar[bool] = False
    warning: ClassVar[str] = ""

    @classmethod
    def sized(cls, features: int, classes: int, shapes: Shapes) -> Self:
        """An untrained head. `shapes` are those of the tensors that it will be given, and settle any other size."""
        return cls(features, classes)

    def unsure_threshold(self) -> float:
        """The top probability below which a prediction is unsure."""
        return DEFAULT_UNSURE_BELOW

    def unfamiliar(self, features: torch.Tensor) -> torch.Tensor:
        """Shape (B,). Whether each scan is unlike the training scans."""
        return features.new_zeros(len(features), dtype=torch.bool)


class LinearHead(nn.Linear, Head):
    """The usual head."""

    kind = "linear"
    description = "A linear layer on the pooled features."


class MahalanobisHead(Head):
    """The head that picks the nearest class mean under one covariance: a linear map of the last stages' features."""

    kind = "mahalanobis"
    description = "The nearest class mean, over the last three stages' pooled features."
    stages_read = POOLED_STAGES
    warning = (
        "The Mahalanobis head's probabilities are uncalibrated: they rank the classes, and are no measure of "
        "confidence."
    )

    discriminants: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("discriminants", torch.zeros(classes, features))
        self.register_buffer("offsets", torch.zeros(classes))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(features.device.type, enabled=False):  # its large terms nearly cancel
            return functional.linear(features, self.discriminants, self.offsets)


class PrototypeHead(Head):
    """The head that compares unit-length embeddings with one prototype per class, already divided by τ."""

    kind = "prototypes"
    description = "The cosine similarity of the projected features to each class's prototype."

    prototypes: torch.Tensor

    def __init__(self, features: int, classes: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(features, width)
        self.register_buffer("prototypes", torch.zeros(classes, width))

    @classmethod
    def sized(cls, features: int, classes: int, shapes: Shapes) -> Self:
        return cls(features, classes, width=shapes["prototypes"][1])

    def embed(self, features: torch.Tensor) -> torch.Tensor:
        """Project features to embeddings of unit length, (B, width)."""
        return functional.normalize(self.projection(features).float(), dim=1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.linear(self.embed(features), self.prototypes)


class Projector(nn.Sequential, Head):
    """The projection head of contrastive pre-training."""

    kind = "projector"
    description = "A projection for contrastive pre-training."
    classifies = False

    def __init__(self, features: int) -> None:
        super().__init__(nn.Linear(features, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 128))

    @classmethod
    def sized(cls, features: int, classes: int, shapes: Shapes) -> Self:
        return cls(features)


class _ThresholdedHead(Head):
    """A linear layer on x = (features, 1) · scale, with thresholds for unsure answers and unfamiliar scans.

    Attributes:
        coefficients: Shape (C, D + 1).
        unfamiliar_above: The `novelty` above which a scan is unfamiliar.
        unsure_below: The top probability below which an answer is unsure.
    """

    has_thresholds = True

    scale: torch.Tensor
    coefficients: torch.Tensor
    unfamiliar_above: torch.Tensor
    unsure_below: torch.Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.zeros(features + 1))
        self.register_buffer("coefficients", torch.zeros(classes, features + 1))
        self.register_buffer("unfamiliar_above", torch.zeros(1))
        self.register_buffer("unsure_below", torch.zeros(1))

    def inputs(self, features: torch.Tensor) -> torch.Tensor:
        """Shape (B, D + 1). The linear layer's inputs."""
        return functional.pad(features, (0, 1), value=1) * self.scale

    def novelty(self, inputs: torch.Tensor) -> torch.Tensor:
        """Shape (B,). How far each scan lies from the training scans."""
        raise NotImplementedError

    def unsure_threshold(self) -> float:
        return self.unsure_below.item()

    def unfamiliar(self, features: torch.Tensor) -> torch.Tensor:
        return self.novelty(self.inputs(features)) > self.unfamiliar_above

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(features.device.type, enabled=False):  # its many terms nearly cancel
            return functional.linear(self.inputs(features), self.coefficients)


class RidgeHead(_ThresholdedHead):
    """The head of `concord-fast`: ridge regression on standardised features.

    A scan's novelty is the mean square of its standardised features. Its leverage would catch more, but needs the
    features' second moments, from which anyone can tell which scans the model was trained on.

    Attributes:
        shift: Shape (D + 1,). Added to the scaled features, to centre them.
    """

    kind = "ridge"
    description = "Ridge regression on a frozen network's features."
    calibrated = True

    shift: torch.Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes)
        self.register_buffer("shift", torch.zeros(features + 1))

    def inputs(self, features: torch.Tensor) -> torch.Tensor:
        return super().inputs(features) + self.shift

    def novelty(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs[:, :-1].square().mean(dim=1)


class LogisticHead(_ThresholdedHead):
    """The head of a differentially private run: logistic regression, fitted by noisy gradient descent.

    A scan's novelty is the squared length of its scaled features, without their part along `direction`.

    Attributes:
        direction: Shape (D,). The features' mean direction, of length 1.
    """

    kind = "logistic"
    description = "Logistic regression on a frozen network's features, fitted with differential privacy."

    direction: torch.Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes)
        self.register_buffer("direction", torch.zeros(features))

    def novelty(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled = inputs[:, :-1]
        centred = scaled - torch.outer(scaled @ self.direction, self.direction)
        return centred.square().sum(dim=1)


HEADS: dict[str, type[Head]] = {
    head.kind: head for head in (LinearHead, MahalanobisHead, PrototypeHead, Projector, RidgeHead, LogisticHead)
}


def with_head(weights: Mapping[str, np.ndarray], head: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The encoder of `weights` under another head, whose tensors are named as in its own module."""
    encoder = {name: array for name, array in weights.items() if not name.startswith(HEAD)}
    return encoder | {HEAD + name: array for name, array in head.items()}


def head_of(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The head's tensors, named as `with_head` takes them."""
    return {name.removeprefix(HEAD): array for name, array in weights.items() if name.startswith(HEAD)}


def head_shapes(weights: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
    """The shapes of the head's tensors."""
    return {name: list(array.shape) for name, array in head_of(weights).items()}
