"""A network's weights as plain arrays, and the sources of initial weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torchvision

from octfl.errors import InputError
from octfl.models import sources
from octfl.models.backbones import BACKBONES, Classifier
from octfl.models.frozen import FrozenClassifier
from octfl.models.heads import HEAD, head_for, head_name

Weights = dict[str, np.ndarray]
_SEEDING = threading.Lock()  # torch initialises layers from one global generator


def weights_of(model: torch.nn.Module) -> Weights:
    """A copy of the model's parameters and buffers."""
    return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in model.state_dict().items()}


def load_weights(model: torch.nn.Module, weights: Weights) -> None:
    """Copy `weights` into the model."""
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch's generator for a block, so that the layers made in it depend on `seed` alone."""
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build(backbone: str, classes: int, seed: int = 0, source: dict[str, torch.Tensor] | None = None) -> Classifier:
    """A network whose random layers depend on `seed` alone."""
    with seeded(seed):
        return Classifier(backbone, classes, source)


@cache
def _template(backbone: str, classes: int) -> Classifier:
    """A network to copy, which is far quicker than initialising one."""
    return build(backbone, classes)


def network_of(backbone: str, classes: int, weights: Weights) -> Classifier:
    """A network that holds `weights`, with whichever head they have."""
    model: Classifier
    if head_name(weights) == "ridge":
        with seeded(0):
            model = FrozenClassifier(backbone, classes)
    else:
        model, spec = deepcopy(_template(backbone, classes)), BACKBONES[backbone]
        with seeded(0):
            model.head = head_for(weights, spec.features, sum(spec.widths), classes)
    load_weights(model, weights)
    return model


def _download(network: str, remedy: str) -> sources.Tensors:
    if network == "resnet18":
        return sources.download(sources.RESNET18, remedy)
    try:
        return dict(torchvision.models.get_model_weights(network)["DEFAULT"].get_state_dict(progress=False))
    except Exception as error:  # each HTTP client has errors of its own
        raise InputError(
            f"The ImageNet weights of {network} could not be downloaded ({type(error).__name__}). {remedy}"
        ) from error


def initial_weights(
    backbone: str, classes: int, source: str | Path, seed: int, *, remedy: str, setting: str = "backbone"
) -> Weights:
    """The weights that a run starts from. The head is always new.

    Args:
        source: `imagenet`, `none`, or a file in torchvision's layout or in octfl's own.
        remedy: What to tell the user if the download fails.
        setting: The one that names the backbone.
    """
    pretrained = None
    if isinstance(source, Path):
        pretrained = sources.read_tensors(source)
    elif source == "imagenet":
        pretrained = _download(BACKBONES[backbone].network, remedy)
    try:
        if pretrained is None or not any(name.startswith(HEAD) for name in pretrained):
            return weights_of(build(backbone, classes, seed, pretrained))
        model = build(backbone, classes, seed)
        body = {name: tensor for name, tensor in pretrained.items() if not name.startswith(HEAD)}
        model.load_state_dict(body | model.head.state_dict(prefix=HEAD))
        return weights_of(model)
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The weights in {source} do not fit {backbone}. Set '{setting}' to the network that they are for."
        ) from error
