"""Frozen features for the label check: of each scan, and of an imitation of it on another scanner."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.records import Preparation, Scan
from octfl.models.backbones import Classifier
from octfl.models.heads import with_head
from octfl.models.saved import model_hash
from octfl.models.weights import Weights, build, load_weights
from octfl.progress import in_batches
from octfl.seeds import stream
from octfl.training.device import Compute

EMBEDDER = "resnet18-lite"
PREPARATION = Preparation("retina", 128)
WIDTH = 384
_MOST_IMITATED = 512
_BATCH = {"cpu": 8, "cuda": 64}


def imitate_scanner(image: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """One (1, 1, H, W) image with another gamma and gain, and half the time each, more blur and more noise."""
    from octfl.data.preprocess.augment import blur  # MONAI is slow to import, and the coordinator does without it

    image = image ** np.exp(rng.uniform(-0.6, 0.45)) * rng.uniform(0.8, 1.25)
    if rng.random() < 0.5:
        image = blur(image, torch.tensor(rng.uniform(0, 1.1), device=image.device))
    if rng.random() < 0.5:
        speckle, floor = torch.from_numpy(rng.standard_normal((2, *image.shape), dtype=np.float32)).to(image.device)
        image = image * (1 + rng.uniform(0, 0.25) * speckle) + rng.uniform(0, 0.05) * floor.abs()
    return image.clamp(0, 1)


def _pooled(model: Classifier, images: torch.Tensor) -> torch.Tensor:
    """Shape (B, WIDTH). The root mean square of stages 2 and 3, over each image and its mirror image.

    Columns count for more towards the middle, where a macular scan has the fovea.
    """
    energies = []
    for maps in model.maps(torch.cat([images, images.flip(3)]))[1:]:
        width = maps.shape[3]
        window = torch.sin(torch.pi * (torch.arange(width, device=maps.device) + 0.5) / width) ** 2
        energies.append(maps.square().mean(dim=2) @ (window / window.sum()))
    return torch.cat(energies, dim=1).view(2, len(images), WIDTH).mean(dim=0).sqrt()


@dataclass(frozen=True)
class Embedded:
    """Every scan's features, (N, WIDTH), and how those of some scans move under another scanner, (M, WIDTH)."""

    features: np.ndarray
    shifts: np.ndarray


def _cached(
    folder: Path, scans: Sequence[Scan], cache: Cache, compute: Compute, weights: Weights, *, imitated: bool
) -> np.ndarray:
    name = f"{'imitations' if imitated else 'features'}-{model_hash(with_head(weights, {}))[:16]}"
    store = ArrayStore(cache, name, (WIDTH,), np.float32)
    missing = store.missing(scan.pixel_hash for scan in scans)
    if new := list({scan.pixel_hash: scan for scan in scans if scan.pixel_hash in missing}.values()):
        prepare_scans(folder, new, cache, PREPARATION)
        model = compute.place(build(EMBEDDER, len(weights["head.bias"]))).eval()
        load_weights(model, weights)
        size = _BATCH[compute.device.type]
        for chunk in in_batches(new, 32 * size, f"Embedding {folder.name}{' as if rescanned' * imitated}"):
            keys = [scan.pixel_hash for scan in chunk]
            images = compute.images(prepared_images(cache, PREPARATION, chunk)[:])
            if imitated:
                images = torch.cat([imitate_scanner(i[None], stream(key)) for i, key in zip(images, keys, strict=True)])
            with torch.inference_mode():
                found = torch.cat([_pooled(model, batch) for batch in images.split(size)])
            store.add(dict(zip(keys, found.cpu().numpy(), strict=True)))
    return store.rows([scan.pixel_hash for scan in scans])[:]


def embeddings(folder: Path, scans: Sequence[Scan], cache: Cache, compute: Compute, weights: Weights) -> Embedded:
    """Each scan is embedded once for all runs that share the cache. A few hundred imitations give their spread."""
    features = _cached(folder, scans, cache, compute, weights, imitated=False)
    sample = sorted(range(len(scans)), key=lambda i: scans[i].pixel_hash)[:_MOST_IMITATED]
    imitations = _cached(folder, [scans[i] for i in sample], cache, compute, weights, imitated=True)
    return Embedded(features, imitations - features[sample])
