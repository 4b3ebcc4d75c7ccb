"""Frozen features for the label check, computed once for each scan and cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.records import BAND, Scan
from octfl.errors import InputError
from octfl.models.saved import model_hash
from octfl.models.trunks import feature_count, pool, trunk_of
from octfl.models.weights import Weights
from octfl.progress import in_batches
from octfl.training.device import Compute

_BATCH = {"cpu": 8, "cuda": 64}


@dataclass(frozen=True)
class Embedder:
    """Gives the features of some of a data folder's `scans`. All runs that share the cache share them."""

    folder: Path
    scans: Sequence[Scan]
    cache: Cache
    compute: Compute

    def __call__(self, trunk: str, weights: Weights, numbers: np.ndarray) -> np.ndarray:
        """Shape (N, D), float16, for the scans of those `numbers`."""
        scans, compute = [self.scans[i] for i in numbers], self.compute
        name = f"features-{trunk.removeprefix('timm:')}-{model_hash(weights)[:16]}"
        store = ArrayStore(self.cache, name, (feature_count(trunk),), np.float16)
        missing = store.missing(scan.pixel_hash for scan in scans)
        if new := list({scan.pixel_hash: scan for scan in scans if scan.pixel_hash in missing}.values()):
            prepare_scans(self.folder, new, self.cache, BAND)
            network, size = trunk_of(trunk, weights, compute.place), _BATCH[compute.device.type]
            for chunk in in_batches(new, 32 * size, f"Embedding {self.folder.name}"):
                found = []
                for images in compute.images(prepared_images(self.cache, BAND, chunk)[:]).split(size):
                    with torch.inference_mode():
                        with compute.autocast():
                            maps = network(images)
                        found.append(torch.cat([pool(part) for part in maps], dim=1).half())
                if not (features := torch.cat(found)).isfinite().all():
                    raise InputError(f"{trunk} gives features that are not finite. Check 'check_weights'.")
                store.add(dict(zip((scan.pixel_hash for scan in chunk), features.cpu().numpy(), strict=True)))
        return store.rows([scan.pixel_hash for scan in scans])[:]
