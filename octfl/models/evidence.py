"""Heat maps: where on a scan a model finds the evidence for a class."""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from octfl.models.backbones import Classifier

_COLOUR = np.array([255, 96, 0], dtype=np.float32)
_OPACITY = 0.55


def evidence(network: Classifier, image: torch.Tensor, label: int | None = None) -> np.ndarray:
    """Each pixel's contribution to a class's logit less the mean logit, in the shape of `image`.

    The class is `label`, or else the likeliest.

    It is the gradient times the feature maps (HiResCAM; Draelos and Carin, 2020), which is exact for a linear head.
    Each map's spatial mean is subtracted first, since it says nothing about position.
    """
    with torch.no_grad():
        maps = network.maps(image[None])
    logits = network.head(network.read([part.requires_grad_() for part in maps]))[0]
    lead = (logits.max() if label is None else logits[label]) - logits.mean()
    gradients = torch.autograd.grad(lead, maps, allow_unused=True)
    shares = torch.zeros_like(image)
    for part, gradient in zip(maps, gradients, strict=True):
        if gradient is not None:
            gradient = gradient.nan_to_num(0, 0, 0)  # the deviation of a channel that never varies has none
            own = (gradient * (part - part.mean(dim=(2, 3), keepdim=True))).sum(dim=1, keepdim=True).detach()
            shares += functional.interpolate(own * own.numel(), image.shape[1:], mode="bilinear")[0]
    return shares[0].cpu().numpy()


def overlay(scan: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The scan, from 0 to 1, tinted where `heat` is positive, and most at its peak."""
    share = _OPACITY * (heat.clip(0) / max(heat.max(), 1e-12))[:, :, None]
    grey = 255 * scan[:, :, None] / max(scan.max(), 1e-12)
    return Image.fromarray(np.rint(grey * (1 - share) + _COLOUR * share).astype(np.uint8))
