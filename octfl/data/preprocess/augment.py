"""MONAI transforms for whole batches, on any device, with a separate draw for each scan.

A batch is (B, 1, H, W) from 0 to 1. There are no vertical flips, quarter turns or cut-outs: a B-scan
has a top, and a lesion can be small.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from monai.transforms import Compose, Randomizable, Transform
from torch.nn import functional


def blur(images: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    """Apply a Gaussian blur with one `sigma`, in pixels, for each scan."""
    taps = torch.arange(-3, 4, device=images.device)
    kernels = torch.softmax(-0.5 * (taps / sigma.reshape(-1, 1).clamp(min=1e-3)) ** 2, dim=1)
    channels = functional.pad(images.transpose(0, 1), (3, 3, 3, 3), mode="replicate")
    for kernel in (kernels[:, None, :, None], kernels[:, None, None, :]):
        channels = functional.conv2d(channels, kernel, groups=len(images))
    return channels.transpose(0, 1)


class _PerScan(Randomizable, Transform):
    """A transform that draws its parameters separately for each scan of a batch."""

    def on_device(self, values: np.ndarray, batch: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(values, dtype=batch.dtype).to(batch.device, non_blocking=True)

    def draw(self, low: float, high: float, batch: torch.Tensor) -> torch.Tensor:
        return self.on_device(self.R.uniform(low, high, (len(batch), 1, 1, 1)), batch)


class RandFlip(_PerScan):
    """Mirror half of the scans, left to right."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        return torch.where(self.draw(0, 1, data) < 0.5, data.flip(-1), data)


class RandAffine(_PerScan):
    """Shift and zoom by up to a share of the side, and rotate by up to some degrees."""

    def __init__(self, shift: float = 0, degrees: float = 0, zoom: float = 0) -> None:
        self.shift = shift
        self.degrees = degrees
        self.zoom = zoom

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        across, down, turn, closer = self.R.uniform(-1, 1, (4, len(data)))
        angle = np.radians(turn * self.degrees)
        scale = 1 + closer * self.zoom
        cos = scale * np.cos(angle)
        sin = scale * np.sin(angle)
        matrices = np.stack([cos, -sin, 2 * self.shift * across, sin, cos, 2 * self.shift * down], axis=1)
        affines = self.on_device(matrices, data).view(-1, 2, 3)
        grid = functional.affine_grid(affines, list(data.shape), align_corners=False)
        return functional.grid_sample(data, grid, align_corners=False)


class RandGain(_PerScan):
    """Multiply each scan by a factor from 0.85 to 1.15."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        return (data * self.draw(0.85, 1.15, data)).clamp(0, 1)


class RandGamma(_PerScan):
    """Raise each scan to a power from 0.7 to 1.4."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        return data ** self.draw(np.log(0.7), np.log(1.4), data).exp()


class RandSpeckle(_PerScan):
    """Apply multiplicative noise of up to 10%."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator(data.device).manual_seed(int(self.R.randint(2**31)))
        noise = torch.randn(data.shape, generator=generator, device=data.device)
        return (data * (1 + self.draw(0, 0.1, data) * noise)).clamp(0, 1)


class RandBlur(_PerScan):
    """Apply a Gaussian blur of up to one pixel."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        return blur(data, self.draw(0, 1, data))


AUGMENTATIONS: dict[str, Callable[[], _PerScan]] = {
    "flip": RandFlip,
    "shift": partial(RandAffine, shift=0.05),
    "rotate": partial(RandAffine, degrees=10),
    "zoom": partial(RandAffine, zoom=0.1),
    "gain": RandGain,
    "gamma": RandGamma,
    "speckle": RandSpeckle,
    "blur": RandBlur,
}


def augmenter(names: Sequence[str], seed: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Compose the named augmentations, in order, drawing from one seed."""
    composed = Compose([AUGMENTATIONS[name]() for name in names]).set_random_state(seed=seed)

    def augment(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):  # bf16 is too coarse for sampling coordinates
            return composed(images)

    return augment
