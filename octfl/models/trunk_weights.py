"""The weights of a frozen trunk, from the Hub or from a file."""

from pathlib import Path

import torch

from octfl.common.errors import InputError
from octfl.data.records import BAND
from octfl.models import sources
from octfl.models.checkpoints import fitted
from octfl.models.heads import with_head
from octfl.models.trunks import DINOV2, RESNET, trunk_as_published
from octfl.models.weights import Weights, initial_weights, seeded, weights_of


def trunk_weights(
    name: str, source: str | Path, settings: tuple[str, str] = ("check_backbone", "check_weights")
) -> Weights:
    """The weights of the layers that a trunk uses.

    Args:
        source: A file, or `imagenet` for the published weights.
        settings: The names of the settings that gave `name` and `source`, for error messages.
    """
    name_setting, source_setting = settings
    offline = f"Set '{name_setting}', and set '{source_setting}' to a local file of its weights."
    if source == "none" or (source == "imagenet" and name not in (DINOV2, RESNET)):
        raise InputError(f"A frozen trunk needs pretrained features. Set '{source_setting}' to a file of {name}'s.")
    if name == RESNET:
        return with_head(initial_weights(name, 2, source, 0, remedy=offline, setting=name_setting), {})
    if isinstance(source, Path):
        tensors = sources.read_tensors(source)
    else:
        tensors = sources.download(sources.DINOV2_SMALL, offline)
    with seeded(0):
        trunk = trunk_as_published(name)
    wanted = trunk.network.state_dict()
    trunk.network.load_state_dict(fitted(tensors, wanted, source, name, name_setting, uncut=trunk.uncut))
    try:
        trunk.fit_input().eval()
        if name != DINOV2:
            trunk(torch.zeros(1, 1, *BAND.shape))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        size = " × ".join(map(str, BAND.shape))
        raise InputError(f"{name} cannot take a scan of {size} pixels. Choose another '{name_setting}'.") from error
    return weights_of(trunk)
