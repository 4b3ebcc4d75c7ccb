"""The frozen networks of the label check, which turn a flattened scan into one vector of features."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from octfl.data.records import BAND
from octfl.errors import InputError
from octfl.models import sources
from octfl.models.backbones import BACKBONES
from octfl.models.heads import with_head
from octfl.models.weights import Weights, build, initial_weights, load_weights, seeded, weights_of

DINOV2, RESNET = "dinov2-small", "resnet18-lite"
_INNER_SHARE = 5 / 8
_STATISTICS = 4
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_OFFLINE = "Set 'check_backbone', and set 'check_weights' to a local file of its weights."


def pool(maps: torch.Tensor) -> torch.Tensor:
    """From (B, D, H, W) to (B, 4·D): the mean and the standard deviation of the inner retina, then of the outer.

    Flattening puts the pigment epithelium three quarters of the way down, so a row stands for a depth. Columns count
    for more towards the middle, where a macular scan has the fovea.
    """
    window = torch.sin(torch.pi * (torch.arange(maps.shape[3], device=maps.device) + 0.5) / maps.shape[3]) ** 2
    window, statistics = window / window.sum(), []
    for part in maps.float().tensor_split([round(_INNER_SHARE * maps.shape[2])], dim=2):
        mean = part.mean(dim=2) @ window
        statistics += [mean, ((part - mean[:, :, None, None]).square().mean(dim=2) @ window).sqrt()]
    return torch.cat(statistics, dim=1)


class _TimmTrunk(nn.Module):
    """A timm network up to the middle one of its layers that have a sixteenth of the input's resolution.

    That is the sixth of a ViT's twelve blocks, and a ResNet's third stage. Later layers carry over worse from
    photographs to OCT, and from one scanner to another.
    """

    def __init__(self, name: str) -> None:
        import timm  # slow to import

        super().__init__()
        architecture = "vit_small_patch14_dinov2" if name == DINOV2 else name.removeprefix("timm:")
        if not timm.is_model(architecture):
            raise InputError(f"timm has no network '{architecture}'. Correct 'check_backbone'.")
        options: dict[str, Any] = {"weight_init": "skip"} if name == DINOV2 else {}
        self.network: Any = timm.create_model(architecture.partition(".")[0], num_classes=0, **options)
        layers = list(getattr(self.network, "feature_info", []))
        fitting = [i for i, layer in enumerate(layers) if 14 <= layer["reduction"] <= 16]
        prune = getattr(self.network, "prune_intermediate_layers", None)
        if not fitting or not prune:
            raise InputError(f"{name} gives no feature maps at a stride of 14 or 16. Choose another 'check_backbone'.")
        self._layer = fitting[(len(fitting) - 1) // 2]
        self.width = layers[self._layer]["num_chs"]
        prune([self._layer])

    def take(self, tensors: sources.Tensors) -> None:
        """Load the layers that are used."""
        self.network.load_state_dict({key: tensors[key] for key in self.network.state_dict()})

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        mean, deviation = (images.new_tensor(v).view(1, 3, 1, 1) for v in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
        options = {"norm": True, "stop_early": True, "intermediates_only": True}
        return self.network.forward_intermediates((images - mean) / deviation, indices=[self._layer], **options)


def _from_transformers(tensors: sources.Tensors) -> sources.Tensors:
    """Rename DINOv2's tensors from the layout of `facebook/dinov2-small` to timm's, and join query, key and value."""
    renamed = {}
    for key, tensor in tensors.items():
        if ".query." in key:
            tensor = torch.cat([tensors[key.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in (
            ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
            ("embeddings.position_embeddings", "pos_embed"),
            ("embeddings.", ""),
            ("encoder.layer", "blocks"),
            ("attention.attention.query", "attn.qkv"),
            ("attention.output.dense", "attn.proj"),
            ("layer_scale", "ls"),
            ("lambda1", "gamma"),
            ("layernorm", "norm"),
        ):
            key = key.replace(old, new)
        renamed[key] = tensor
    return renamed


def _timm_trunk(name: str) -> _TimmTrunk:
    with seeded(0):
        return _TimmTrunk(name)


@cache
def feature_count(name: str) -> int:
    """The number of features that a trunk gives for each scan."""
    known = {DINOV2: 384, RESNET: sum(BACKBONES[RESNET].widths[1:])}
    return _STATISTICS * (known.get(name) or _timm_trunk(name).width)


def trunk_weights(name: str, source: str | Path) -> Weights:
    """The weights of the layers that a trunk uses. `source` is a file, or `imagenet` for the published ones."""
    if source == "none" or (source == "imagenet" and name not in (DINOV2, RESNET)):
        raise InputError(f"The label check needs pretrained features. Set 'check_weights' to a file of {name}'s.")
    if name == RESNET:
        return with_head(initial_weights(name, 2, source, 0, remedy=_OFFLINE, setting="check_backbone"), {})
    tensors = (
        sources.read_tensors(source) if isinstance(source, Path) else sources.download(sources.DINOV2_SMALL, _OFFLINE)
    )
    trunk = _timm_trunk(name)
    try:
        trunk.take(_from_transformers(tensors) if "embeddings.cls_token" in tensors else tensors)
    except (KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The weights in {source} do not fit {name}. Set 'check_backbone' to the network that they are for."
        ) from error
    return weights_of(trunk)


def trunk_of(
    name: str, weights: Weights, place: Callable[[nn.Module], nn.Module]
) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    """A function from images, (B, 1, H, W) as `BAND` prepares them, to feature maps. `place` moves it to a device."""
    if name == RESNET:
        network = build(name, 2)
        network.head = nn.Identity()
        load_weights(network, weights)
        place(network).eval()
        return lambda images: network.maps(images)[1:]
    trunk = _timm_trunk(name)
    load_weights(trunk, weights)
    if hasattr(trunk.network, "set_input_size"):
        trunk.network.set_input_size(BAND.shape)
    return place(trunk).eval()
