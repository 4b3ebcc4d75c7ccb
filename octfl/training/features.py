"""A frozen trunk's cached features, as the inputs of the layers that are trained on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from octfl.data.cache.store import Rows

Augment = Callable[[torch.Tensor], torch.Tensor]
_DROPOUT = 0.2


@dataclass(frozen=True)
class Features:
    """The standardised features of N scans, which take the place of their images.

    A batch has the shape (B, V, D): each scan's own features, then those of its augmented views. A network reads the
    first of the V, so augmenting a scan means moving another to the front.

    Attributes:
        views: V arrays of shape (N, D), as the trunk gave them.
        mean, scale: Shape (D,).
    """

    views: Sequence[Rows]
    mean: np.ndarray
    scale: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.views[0])

    def __getitem__(self, index: np.ndarray | slice) -> torch.Tensor:
        features = torch.from_numpy(np.stack([view[index] for view in self.views], axis=1)).float()
        return features.sub_(torch.from_numpy(self.mean)).div_(torch.from_numpy(self.scale)).to(self.device)


def feature_augmenter(seed: int, *, strong: bool) -> Augment:
    """Make the augmentation of `Features`: dropout, and if `strong` a random augmented view in place of each scan."""
    rng = np.random.default_rng(seed)

    def augment(batch: torch.Tensor) -> torch.Tensor:
        scans, views, width = batch.shape
        draws = np.frombuffer(rng.bytes(scans * width), np.uint8).reshape(scans, width)  # far quicker than floats
        kept = (draws >= round(256 * _DROPOUT)) * np.float32(1 / (1 - _DROPOUT))
        augmented = batch.clone()
        if strong and views > 1:
            augmented[:, 0] = batch[np.arange(scans), rng.integers(1, views, scans)]
        augmented[:, 0] *= torch.from_numpy(kept).to(batch.device)
        return augmented

    return augment
