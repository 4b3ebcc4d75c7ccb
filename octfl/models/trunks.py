"""The frozen trunks, which turn a flattened scan into one vector of features."""

from functools import cache
from typing import Any

import torch
from torch import nn

from octfl.common.errors import InputError
from octfl.data.records import BAND
from octfl.models import dinov2
from octfl.models.backbones import BACKBONES, TorchvisionClassifier

DINOV2 = "dinov2-small"
RESNET = "resnet18-lite"
_INNER_SHARE = 5 / 8
_STATISTICS = 4
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def pool(maps: torch.Tensor) -> torch.Tensor:
    """From (B, D, H, W) to (B, 4·D): the mean and the standard deviation of the inner retina, then of the outer.

    Flattening puts the pigment epithelium three quarters of the way down, so a row stands for a depth. Columns count
    for more towards the middle, where a macular scan has the fovea.
    """
    window = torch.sin(torch.pi * (torch.arange(maps.shape[3], device=maps.device) + 0.5) / maps.shape[3]) ** 2
    window = window / window.sum()
    statistics = []
    for part in maps.float().tensor_split([round(_INNER_SHARE * maps.shape[2])], dim=2):
        mean = part.mean(dim=2) @ window
        variance = (part - mean[:, :, None, None]).square().mean(dim=2) @ window
        statistics += [mean, variance.sqrt()]
    return torch.cat(statistics, dim=1)


def pool_all(maps: list[torch.Tensor]) -> torch.Tensor:
    """A scan's features: those of each of a trunk's maps, one after another."""
    return torch.cat([pool(part) for part in maps], dim=1)


def _as_photographs(images: torch.Tensor) -> torch.Tensor:
    """From grey images to the three normalised channels that networks trained on photographs expect."""
    mean = images.new_tensor(_IMAGENET_MEAN).view(1, 3, 1, 1)
    deviation = images.new_tensor(_IMAGENET_DEVIATION).view(1, 3, 1, 1)
    return (images - mean) / deviation


class Dinov2Trunk(nn.Module):
    """The default trunk. It computes what a `TimmTrunk` of `vit_small_patch14_dinov2` does."""

    def __init__(self) -> None:
        super().__init__()
        self.network = dinov2.Dinov2()
        self.uncut = self.network.published_keys()

    def fit_input(self) -> "Dinov2Trunk":
        """Resample the position embeddings for the shape of `BAND`."""
        self.network.set_input_size(BAND.shape)
        return self

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [self.network(_as_photographs(images))]


class TimmTrunk(nn.Module):
    """A timm network up to the middle one of its layers that have a sixteenth of the input's resolution.

    That is the sixth of a ViT's twelve blocks, and a ResNet's third stage. Later layers carry over worse from
    photographs to OCT, and from one scanner to another.
    """

    def __init__(self, name: str) -> None:
        import timm  # slow to import

        super().__init__()
        architecture = name.removeprefix("timm:")
        if not timm.is_model(architecture):
            raise InputError(f"timm has no network '{architecture}'. Correct the trunk's name.")
        self.network: Any = timm.create_model(architecture.partition(".")[0], num_classes=0)
        layers = list(getattr(self.network, "feature_info", []))
        fitting = [i for i, layer in enumerate(layers) if 14 <= layer["reduction"] <= 16]
        prune = getattr(self.network, "prune_intermediate_layers", None)
        if not fitting or not prune:
            raise InputError(f"{name} gives no feature maps at a stride of 14 or 16. Choose another trunk.")
        self._layer = fitting[(len(fitting) - 1) // 2]
        self.width = layers[self._layer]["num_chs"]
        self.uncut = set(self.network.state_dict())
        prune([self._layer])

    def fit_input(self) -> "TimmTrunk":
        """Resample a transformer's position embeddings for the shape of `BAND`."""
        if hasattr(self.network, "set_input_size"):
            self.network.set_input_size(BAND.shape)
        return self

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        options = {"norm": True, "stop_early": True, "intermediates_only": True}
        return self.network.forward_intermediates(_as_photographs(images), indices=[self._layer], **options)


class _ResNetTrunk(TorchvisionClassifier):
    """The second and third stage of `resnet18-lite`."""

    def __init__(self) -> None:
        super().__init__(RESNET, 2)
        del self.head

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:  # type: ignore[override]
        return self.maps(images)[1:]


@cache
def feature_count(name: str) -> int:
    """The number of features that a trunk gives for each scan."""
    known = {DINOV2: dinov2.WIDTH, RESNET: sum(BACKBONES[RESNET].widths[1:])}
    with torch.device("meta"):
        return _STATISTICS * (known.get(name) or TimmTrunk(name).width)


def trunk_as_published(name: str) -> Dinov2Trunk | TimmTrunk:
    """An untrained trunk whose tensors have the shapes of the network's published file, until `fit_input`."""
    return Dinov2Trunk() if name == DINOV2 else TimmTrunk(name)


def new_trunk(name: str) -> nn.Module:
    """An untrained module from images, (B, 1, H, W) as `BAND` prepares them, to a list of feature maps."""
    return (_ResNetTrunk() if name == RESNET else trunk_as_published(name).fit_input()).eval()
