"""A second, differently augmented view of each scan."""

from collections.abc import Callable
from typing import Any

import torch

from octfl.common.seeds import draw_seed
from octfl.federation.client.site import Site
from octfl.training.loop import Batch


def strong_view(site: Site[Any], purpose: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Make a function that applies both `augment` and `extra_augment` to a batch. `purpose` names its random stream."""
    from octfl.data.preprocess.augment import augmenter  # MONAI is slow to import, and only sites need it

    augmentations = [*site.settings.augment, *site.settings.extra_augment]
    return augmenter(augmentations, draw_seed(site.rng(purpose)))


def two_views(batch: Batch) -> torch.Tensor:
    """Two random views of the batch under `augment`, one after the other: (2B, 1, H, W)."""
    return batch.augment(torch.cat([batch.plain, batch.plain]))
