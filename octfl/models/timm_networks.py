"""Any of timm's networks as a backbone, by the name `timm:NAME`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from octfl.common.errors import InputError
from octfl.models.backbones import Classifier
from octfl.models.heads import POOLED_STAGES, LinearHead

TIMM = "timm:"
IMAGE_SIZE = "image_size"
"""The name of the buffer that says which size of image a network's weights are for."""
_STAGES = 4


def stage_ends(layers: Sequence[Mapping[str, Any]]) -> list[str]:
    """The last module of each stage, from timm's `feature_info`.

    The stages are the last four resolutions. A network of one resolution, such as a ViT, is cut into quarters.
    """
    by_reduction = {layer["reduction"]: layer["module"] for layer in layers}
    if len(by_reduction) >= POOLED_STAGES:
        return list(by_reduction.values())[-_STAGES:]
    return [layers[math.ceil(len(layers) * (k + 1) / _STAGES) - 1]["module"] for k in range(_STAGES)]


def _create(name: str, size: int) -> Any:
    import timm  # slow to import

    if not timm.is_model(name):
        raise InputError(f"timm has no network '{name}'. Correct 'backbone'; timm.list_models() gives the names.")
    published = timm.models.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": size} if published and published.fixed_input_size else {}
    network = timm.create_model(name, num_classes=0, **options)
    for layer in network.modules():  # these would draw from PyTorch's global generator, and not from the run's seed
        if isinstance(layer, timm.layers.DropPath):
            layer.drop_prob = 0.0
        elif isinstance(layer, nn.Dropout):
            layer.p = 0.0
    return network


class TimmClassifier(Classifier):
    """A timm network under our head. It gets the grey image three times, normalised as in its pretraining."""

    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, backbone: str, classes: int, size: int) -> None:
        """Build the network for images of that side, and try it on one."""
        super().__init__(classes, widths=())
        try:
            self.network: Any = _create(backbone.removeprefix(TIMM), size)
            self._ends = stage_ends(list(self.network.feature_info))
            for name, key in (("mean", "mean"), ("deviation", "std")):
                self.register_buffer(name, torch.tensor(self.network.pretrained_cfg[key]).float().view(1, 3, 1, 1))
            self.register_buffer(IMAGE_SIZE, torch.tensor(size))
            with torch.no_grad():
                self.widths = tuple(maps.shape[1] for maps in self.eval().maps(torch.zeros(1, 1, size, size)))
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{backbone} gives no feature maps for images of {size} pixels ({type(error).__name__}: {error}). "
                "Choose another 'backbone' or 'image_size'."
            ) from error
        self.head = LinearHead(self.widths[-1], classes)
        self.train()

    def _as_maps(self, output: torch.Tensor) -> torch.Tensor:
        if output.ndim == 3:
            patches = output[:, getattr(self.network, "num_prefix_tokens", 0) :]
            side = math.isqrt(patches.shape[1])
            return patches.transpose(1, 2).unflatten(2, (side, side))
        return output.permute(0, 3, 1, 2) if getattr(self.network, "output_fmt", None) == "NHWC" else output

    def maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The output of the last three stages, each (B, D, H, W). The last is after the network's final layers."""
        found: dict[nn.Module, torch.Tensor] = {}
        tapped = [self.network.get_submodule(name) for name in self._ends[-POOLED_STAGES:-1]]
        with ExitStack() as hooks:
            for stage in tapped:
                hooks.enter_context(stage.register_forward_hook(lambda m, _, output: found.update({m: output})))
            last = self.network.forward_features((images - self.mean) / self.deviation)
        return [self._as_maps(output) for output in (*(found[stage] for stage in tapped), last)]

    def freeze(self, stages: int) -> None:
        """Freeze every layer up to the end of that many stages, with the embeddings that precede them."""
        self.requires_grad_(True)
        if stages:
            layers = list(self.network.modules())
            *_, last = self.network.get_submodule(self._ends[stages - 1]).modules()
            for layer in layers[: layers.index(last) + 1]:  # some also hold later layers, so nothing may recurse
                layer.training = False
                for parameter in layer.parameters(recurse=False):
                    parameter.requires_grad_(False)
