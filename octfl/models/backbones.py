"""The base of every network, and the light CNNs from torchvision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn

from octfl.models.heads import POOLED_STAGES, Head, LinearHead, Shapes


@dataclass(frozen=True)
class Backbone:
    """A backbone's definition: the torchvision layers of each stage, and the widths of the last three stages."""

    network: str
    stem: str
    stages: tuple[str, ...]
    widths: tuple[int, int, int]

    @property
    def features(self) -> int:
        """The width of the last stage."""
        return self.widths[-1]


# Max pooling and ReLU commute, and pooling first leaves a quarter of the values to rectify.
_RESNET = ("conv1 bn1 maxpool relu layer1", "layer2", "layer3", "layer4")
BACKBONES = {
    "resnet18-lite": Backbone("resnet18", "conv1", _RESNET[:3], (64, 128, 256)),
    "resnet18": Backbone("resnet18", "conv1", _RESNET, (128, 256, 512)),
    "squeezenet1_1": Backbone(
        "squeezenet1_1",
        "features.0",
        tuple(" ".join(f"features.{i}" for i in layers) for layers in ((0, 2, 1, 3, 4), range(5, 8), range(8, 13))),
        (128, 256, 512),
    ),
    "shufflenet_v2_x1_0": Backbone(
        "shufflenet_v2_x1_0", "conv1.0", ("conv1 maxpool stage2", "stage3", "stage4 conv5"), (116, 232, 1024)
    ),
    "regnet_y_400mf": Backbone(
        "regnet_y_400mf",
        "stem.0",
        ("stem trunk_output.block1", *(f"trunk_output.block{i}" for i in (2, 3, 4))),
        (104, 208, 440),
    ),
}


def _torchvision_network(name: str) -> nn.Module:
    import torchvision  # slow to import

    return torchvision.models.get_model(name)


def torchvision_tensors(backbone: str) -> dict[str, torch.Tensor]:
    """Untrained tensors of the layers that a backbone uses, under torchvision's names."""
    spec = BACKBONES[backbone]
    used = tuple(f"{layer}." for stage in spec.stages for layer in stage.split())
    tensors = _torchvision_network(spec.network).state_dict()
    return {key: tensor for key, tensor in tensors.items() if key.startswith(used) and "num_batches" not in key}


class Classifier(nn.Module):
    """An encoder and a head, which map images, (B, 1, H, W) from 0 to 1, to logits. A subclass adds the encoder.

    Attributes:
        widths: The number of pooled features of each of the encoder's last stages.
    """

    head: Head

    def __init__(self, classes: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.classes = classes
        self.widths = widths

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The encoder's feature maps, each (B, D, H, W), from its earlier stages to its last."""
        raise NotImplementedError

    def freeze(self, stages: int) -> None:
        """Freeze the weights and batch statistics of that many first stages only. Call it after `train`."""
        raise NotImplementedError

    def replace_head(self, head: type[Head], shapes: Shapes) -> None:
        """Put on an untrained head of that kind, for tensors of those shapes."""
        features = sum(self.widths[-head.stages_read :])
        self.head = head.sized(features, self.classes, shapes)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """The last stage's output, (B, D), pooled in float32."""
        return _average_pooled(self.maps(images)[-1])

    def pooled(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The last three stages, each pooled in float32."""
        return [_average_pooled(stage) for stage in self.maps(images)[-POOLED_STAGES:]]

    def read(self, maps: list[torch.Tensor]) -> torch.Tensor:
        """The features that the head reads from the encoder's `maps`."""
        return torch.cat([_average_pooled(stage) for stage in maps[-self.head.stages_read :]], dim=1)

    def outputs(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The features that the head reads, and its logits."""
        features = self.read(self.maps(images))
        return features, self.head(features).float()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.outputs(images)[1]


def _average_pooled(maps: torch.Tensor) -> torch.Tensor:
    return maps.mean(dim=(2, 3), dtype=torch.float32)


class TorchvisionClassifier(Classifier):
    """One of `BACKBONES`, with a stem that takes one grey channel."""

    def __init__(self, backbone: str, classes: int, pretrained: Mapping[str, torch.Tensor] | None = None) -> None:
        """Build the network. `pretrained` is as `torchvision_tensors`; summing its RGB filters is exact for grey."""
        spec = BACKBONES[backbone]
        super().__init__(classes, spec.widths)
        network = _torchvision_network(spec.network)
        if pretrained is not None:
            network.load_state_dict(pretrained, strict=False)
        stem = cast(nn.Conv2d, network.get_submodule(spec.stem))
        stem.weight = nn.Parameter(stem.weight.detach().sum(dim=1, keepdim=True))
        stem.in_channels = 1
        self.stages = nn.ModuleList(nn.Sequential(*map(network.get_submodule, stage.split())) for stage in spec.stages)
        self.head = LinearHead(spec.features, classes)

    def freeze(self, stages: int) -> None:
        self.requires_grad_(True)
        for stage in self.stages[:stages]:
            stage.requires_grad_(False).eval()

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        # With one channel, only this spelling makes the convolutions pick the channels-last kernels.
        current = (images[:, 0] * 2 - 1).unsqueeze(3).permute(0, 3, 1, 2)
        outputs = []
        for stage in self.stages:
            current = stage(current)
            outputs.append(current)
        return outputs
