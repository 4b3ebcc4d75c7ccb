"""A second, more strongly augmented view of each scan."""

from typing import Any

from octfl.common.seeds import draw_seed
from octfl.federation.client.site import Site
from octfl.training.features import Augment
from octfl.training.loop import augmenter_for


def strong_view(site: Site[Any], purpose: str) -> Augment:
    """Make a function that applies both `augment` and `extra_augment` to a batch. `purpose` names its random stream."""
    augmentations = [*site.settings.augment, *site.settings.extra_augment]
    return augmenter_for(site.images, augmentations, draw_seed(site.rng(purpose)), strong=True)
