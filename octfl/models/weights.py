"""A network's weights as plain arrays, and the sources of initial weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import torch

from octfl.common.errors import InputError
from octfl.models import sources
from octfl.models.backbones import BACKBONES, Classifier, TorchvisionClassifier, torchvision_tensors
from octfl.models.checkpoints import fitted
from octfl.models.frozen import FROZEN, LAYER_WIDTHS, FeatureClassifier, frozen_classifier, has_trunk
from octfl.models.heads import Head, LinearHead, head_shapes
from octfl.models.timm_networks import IMAGE_SIZE, TIMM, TimmClassifier

Weights = dict[str, np.ndarray]
_SEEDING = threading.RLock()  # torch initialises layers from one global generator
_ANY_SIZE = 224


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


def build(
    backbone: str, classes: int, seed: int = 0, source: sources.Tensors | None = None, size: int = _ANY_SIZE
) -> Classifier:
    """A network to train, whose random layers depend on `seed` alone. Only timm's depend on the images' `size`."""
    with seeded(seed):
        if backbone.startswith(TIMM):
            return TimmClassifier(backbone, classes, size)
        if backbone.startswith(FROZEN):
            return FeatureClassifier(backbone, classes)
        return TorchvisionClassifier(backbone, classes, source)


@cache
def _timm_widths(backbone: str, size: int) -> tuple[int, ...]:
    return build(backbone, 2, size=size).widths


def stage_widths(backbone: str, size: int) -> tuple[int, ...]:
    """The widths of a backbone's last three stages."""
    if backbone.startswith(FROZEN):
        return LAYER_WIDTHS
    return _timm_widths(backbone, size) if backbone.startswith(TIMM) else BACKBONES[backbone].widths


@cache
def _template(backbone: str, classes: int, size: int) -> Classifier:
    """A network to copy, which is far quicker than initialising one."""
    return build(backbone, classes, size=size)


def network_of(backbone: str, classes: int, weights: Weights, head: type[Head] = LinearHead) -> Classifier:
    """A network with that encoder and kind of head, which holds `weights`."""
    model: Classifier
    if has_trunk(weights):  # a trunk is large and needed once, so no copy is kept
        with seeded(0):
            model = frozen_classifier(backbone, classes, head)
    else:
        model = deepcopy(_template(backbone, classes, int(weights.get(IMAGE_SIZE, _ANY_SIZE))))
    with seeded(0):
        model.replace_head(head, head_shapes(weights))
    load_weights(model, weights)
    return model


def _download(network: str, remedy: str) -> sources.Tensors:
    if network == "resnet18":
        return sources.download(sources.RESNET18, remedy)
    import torchvision  # slow to import

    try:
        return dict(torchvision.models.get_model_weights(network)["DEFAULT"].get_state_dict(progress=False))
    except Exception as error:  # each HTTP client has errors of its own
        raise InputError(
            f"The ImageNet weights of {network} could not be downloaded ({type(error).__name__}). {remedy}"
        ) from error


def load_encoder(model: Classifier, tensors: sources.Tensors, source: str | Path, backbone: str, setting: str) -> None:
    """Load all but the head from a checkpoint: for timm's networks in any layout, and for the rest in octfl's own."""
    if isinstance(model, TimmClassifier):
        wanted = model.network.state_dict()
        model.network.load_state_dict(fitted(tensors, wanted, source, backbone, setting, uncut=wanted))
    else:
        wanted = model.get_submodule("stages").state_dict(prefix="stages.")
        model.load_state_dict(fitted(tensors, wanted, source, backbone, setting), strict=False)


def initial_weights(
    backbone: str,
    classes: int,
    source: str | Path,
    seed: int,
    *,
    remedy: str,
    setting: str = "backbone",
    size: int = _ANY_SIZE,
) -> Weights:
    """The weights that a run starts from. The head is always new.

    Args:
        source: `imagenet`, `none`, or a checkpoint file, which may be in octfl's own layout.
        remedy: What to tell the user if the download fails.
        setting: The name of the setting that chose the backbone, for error messages.
        size: The side of the images.
    """
    from_timm = backbone.startswith(TIMM)
    if source == "imagenet" and from_timm:
        raise InputError(f"octfl downloads no weights for {backbone}. {remedy}")
    if source == "none" or backbone.startswith(FROZEN):  # there, `source` is that of the trunk
        return weights_of(build(backbone, classes, seed, size=size))
    if isinstance(source, Path):
        tensors = sources.read_tensors(source)
    else:
        tensors = _download(BACKBONES[backbone].network, remedy)
    if from_timm or any(name.startswith("stages.") for name in tensors):
        model = build(backbone, classes, seed, size=size)
        load_encoder(model, tensors, source, backbone, setting)
        return weights_of(model)
    with seeded(0):
        wanted = torchvision_tensors(backbone)
    found = fitted(tensors, wanted, source, backbone, setting, uncut=wanted if isinstance(source, Path) else ())
    return weights_of(build(backbone, classes, seed, found))
