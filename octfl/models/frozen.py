"""The model of `concord-fast`: a frozen trunk, and one linear layer on its standardised features."""

import torch
from torch import nn
from torch.nn import functional

from octfl.models.backbones import Classifier
from octfl.models.trunks import feature_count, new_trunk, pool_all

TRUNK = "trunk."


class RidgeHead(nn.Module):
    """A linear layer on x = (features, 1) · scale + shift, with what is needed to doubt its answer.

    Attributes:
        coefficients: Shape (C, D + 1).
        inverse: Shape (D + 1, D + 1). That of the fit's second moments, so that x·inverse·x is a scan's leverage.
        unfamiliar_above: The leverage that few of the training scans passed.
        unsure_below: The top probability below which an answer is unsure.
    """

    scale: torch.Tensor
    shift: torch.Tensor
    coefficients: torch.Tensor
    inverse: torch.Tensor
    unfamiliar_above: torch.Tensor
    unsure_below: torch.Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        inputs = features + 1
        shapes = {"scale": [inputs], "shift": [inputs], "coefficients": [classes, inputs], "inverse": [inputs] * 2}
        for name, shape in (shapes | {"unfamiliar_above": [1], "unsure_below": [1]}).items():
            self.register_buffer(name, torch.zeros(shape))

    def _inputs(self, features: torch.Tensor) -> torch.Tensor:
        return functional.pad(features, (0, 1), value=1) * self.scale + self.shift

    def unfamiliar(self, features: torch.Tensor) -> torch.Tensor:
        """Shape (B,). Whether each scan is unlike those that the head was fitted to."""
        x = self._inputs(features)
        return (x @ self.inverse * x).sum(dim=1) > self.unfamiliar_above

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        with torch.autocast(features.device.type, enabled=False):  # its many terms nearly cancel
            return functional.linear(self._inputs(features), self.coefficients)


class FrozenClassifier(Classifier):
    """A trunk and a `RidgeHead`, which map images, (B, 1, H, W) as `BAND` prepares them, to logits."""

    def __init__(self, trunk: str, classes: int) -> None:
        nn.Module.__init__(self)  # it has a trunk in place of a backbone's stages
        self.trunk, self.head, self.classes = new_trunk(trunk), RidgeHead(feature_count(trunk), classes), classes

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The trunk's feature maps, each (B, D, H, W)."""
        return self.trunk(images)

    def read(self, maps: list[torch.Tensor]) -> torch.Tensor:
        """The features that the head reads from those maps."""
        return pool_all(maps)
