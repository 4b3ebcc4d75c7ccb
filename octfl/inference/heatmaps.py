"""Heat maps: where on the original B-scan a model finds the evidence for its answer."""

from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from octfl.data.preprocess.retina import unprepare
from octfl.data.readers import loaded_frames
from octfl.files import new_folder
from octfl.inference.scans import PreparedScans
from octfl.models.backbones import Classifier
from octfl.models.saved import SavedModel
from octfl.progress import in_batches
from octfl.training.device import Compute

_COLOUR, _OPACITY = np.array([255, 96, 0], dtype=np.float32), 0.55


def evidence(network: Classifier, image: torch.Tensor) -> np.ndarray:
    """Each place's share in the lead of the likeliest class's logit over the mean logit, in the shape of `image`.

    It is the gradient times the feature maps (HiResCAM; Draelos and Carin, 2020), which is exact for a linear head.
    The maps are taken from their mean over all places, which tells nothing of where.
    """
    with torch.no_grad():
        maps = network.maps(image[None])
    logits = network.head(network.read([part.requires_grad_() for part in maps]))[0]
    gradients = torch.autograd.grad(logits.max() - logits.mean(), maps, allow_unused=True)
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


def write_heatmaps(saved: SavedModel, scans: PreparedScans, compute: Compute, out: Path) -> None:
    """Write `FILE-FRAME.png` for each scan into the new folder `out`. Each file is decoded once more."""
    listed, network = scans.inventory.scans, compute.place(saved.network)
    files = [list(numbers) for _, numbers in groupby(range(len(listed)), lambda i: listed[i].file)]
    with new_folder(out) as folder:
        for numbers in (numbers for batch in in_batches(files, 64, "Drawing heat maps") for numbers in batch):
            first, wanted = listed[numbers[0]], {listed[i].frame: i for i in numbers}
            (folder / first.file).parent.mkdir(parents=True, exist_ok=True)
            frames = loaded_frames(scans.inventory.folder, first.file, first.crop)
            for number, scan in ((n, frame.scaled()) for n, frame in enumerate(frames, 1) if n in wanted):
                heat = unprepare(evidence(network, compute.tensor(scans[wanted[number]])), scan, saved.preparation)
                overlay(scan, heat).save(folder / f"{first.file}-{number}.png", compress_level=1)
