"""A network small enough that hundreds of runs take little time. It exists only in the process of the tests."""

from contextlib import contextmanager

import pytest
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock

from octfl.models import weights
from octfl.models.backbones import BACKBONES, Backbone
from tests.support import TINY

SPEC = Backbone("resnet18_start", "conv1", ("conv1 bn1 maxpool relu", "layer1", "layer2"), (64, 64, 128))


@torchvision.models._api.register_model()
def resnet18_start():
    """ResNet-18's stem and the first block of two stages, under their own names, so that its weights fit."""
    shortcut = nn.Sequential(nn.Conv2d(64, 128, 1, 2, bias=False), nn.BatchNorm2d(128))
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"relu": nn.ReLU(inplace=True), "maxpool": nn.MaxPool2d(3, 2, 1)}
    layers |= {"layer1": nn.Sequential(BasicBlock(64, 64)), "layer2": nn.Sequential(BasicBlock(64, 128, 2, shortcut))}
    return nn.ModuleDict(layers)


@contextmanager
def as_resnet18():
    """Give the tiny network the name `resnet18`, and choose it in `TINY`. The default backbone stays as it is."""
    download = weights._download
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "resnet18", SPEC)
        patch.setitem(TINY, "backbone", "resnet18")
        patch.setattr(
            weights, "_download", lambda name, remedy: download("resnet18" if name == SPEC.network else name, remedy)
        )
        weights._template.cache_clear()
        yield
        weights._template.cache_clear()
