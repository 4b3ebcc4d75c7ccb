"""The weights of the label check's trunk, from the Hub or from a file."""

from pathlib import Path

import torch

from octfl.errors import InputError
from octfl.models import sources
from octfl.models.heads import with_head
from octfl.models.trunks import DINOV2, RESNET, TimmTrunk
from octfl.models.weights import Weights, initial_weights, seeded, weights_of

_OFFLINE = "Set 'check_backbone', and set 'check_weights' to a local file of its weights."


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


def trunk_weights(name: str, source: str | Path) -> Weights:
    """The weights of the layers that a trunk uses. `source` is a file, or `imagenet` for the published ones."""
    if source == "none" or (source == "imagenet" and name not in (DINOV2, RESNET)):
        raise InputError(f"The label check needs pretrained features. Set 'check_weights' to a file of {name}'s.")
    if name == RESNET:
        return with_head(initial_weights(name, 2, source, 0, remedy=_OFFLINE, setting="check_backbone"), {})
    tensors = (
        sources.read_tensors(source) if isinstance(source, Path) else sources.download(sources.DINOV2_SMALL, _OFFLINE)
    )
    with seeded(0):
        trunk = TimmTrunk(name)
    try:
        tensors = _from_transformers(tensors) if "embeddings.cls_token" in tensors else tensors
        trunk.network.load_state_dict({key: tensors[key] for key in trunk.network.state_dict()})
    except (KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The weights in {source} do not fit {name}. Set 'check_backbone' to the network that they are for."
        ) from error
    return weights_of(trunk.fit_input())
