"""Frozen features for the label check, computed once for each scan and cached."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from octfl.common.aborting import stop_if_aborted
from octfl.common.errors import InputError
from octfl.common.progress import in_batches
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.records import BAND, Scan
from octfl.models.frozen import TRUNK, RidgeHead
from octfl.models.heads import head_of
from octfl.models.saved import model_hash
from octfl.models.trunks import feature_count, new_trunk, pool_all
from octfl.models.weights import Weights, load_weights, seeded
from octfl.training.device import Compute

_BATCH = {"cpu": 16, "cuda": 128}


def feature_store(cache: Cache, trunk: str, weights: Weights, *, exact: bool = False) -> ArrayStore:
    """Open the store of a trunk's features, by `BAND.key`."""
    name = f"features-{trunk.removeprefix('timm:')}-{model_hash(weights)[:16]}{'-exact' * exact}"
    return ArrayStore(cache, name, (feature_count(trunk),), np.float32 if exact else np.float16)


def _key(scan: Scan) -> str:
    return BAND.key(scan.pixel_hash, scan.depth)


@dataclass(frozen=True)
class Embedder:
    """Gives the features of some of a data folder's `scans`. All runs that share the cache share them."""

    folder: Path
    scans: Sequence[Scan]
    cache: Cache
    compute: Compute

    def __call__(
        self, trunk: str, weights: Weights, numbers: np.ndarray, *, exact: bool = False, lenient: bool = False
    ) -> np.ndarray:
        """Shape (N, D), for the scans of those `numbers`: float16, or if `exact` in float32 throughout.

        If `lenient`, features that are not finite are no error, and are given as zeros.
        """
        scans, compute = [self.scans[i] for i in numbers], self.compute
        store = feature_store(self.cache, trunk, weights, exact=exact)
        keys = [_key(scan) for scan in scans]
        missing, lost = store.missing(keys), set[str]()
        if new := list({key: scan for key, scan in zip(keys, scans, strict=True) if key in missing}.values()):
            prepare_scans(self.folder, new, self.cache, BAND)
            with seeded(0):
                network = new_trunk(trunk)
            load_weights(network, weights)
            network, size = compute.place(network), _BATCH[compute.device.type]
            for chunk in in_batches(new, 16 * size, f"Embedding {self.folder.name}"):
                found = []
                for images in compute.images(prepared_images(self.cache, BAND, chunk)[:]).split(size):
                    stop_if_aborted()
                    with torch.inference_mode():
                        with nullcontext() if exact else compute.autocast():
                            maps = network(images)
                        found.append(pool_all(maps) if exact else pool_all(maps).half())
                finite = np.isfinite(features := torch.cat(found).cpu().numpy()).all(axis=1)
                if not (lenient or finite.all()):
                    raise InputError(f"{trunk} gives features that are not finite. Check 'check_weights'.")
                store.add({_key(chunk[i]): features[i] for i in np.flatnonzero(finite).tolist()})
                lost |= {_key(chunk[i]) for i in np.flatnonzero(~finite).tolist()}
            self.cache.trim()
        if not lost:
            return store.rows(keys)[:]
        features = np.zeros((len(scans), feature_count(trunk)), features.dtype)
        if sound := [i for i, key in enumerate(keys) if key not in lost]:
            features[sound] = store.rows([keys[i] for i in sound])[:]
        return features

    def bands(self, numbers: np.ndarray) -> np.ndarray:
        """The scans of those `numbers`, as the trunk is given them: (N, H, W) in uint8."""
        prepare_scans(self.folder, scans := [self.scans[i] for i in numbers], self.cache, BAND)
        return prepared_images(self.cache, BAND, scans)[:]

    def classify(self, trunk: str, weights: Weights) -> np.ndarray:
        """Shape (N, C). All scans' probabilities under a `FrozenClassifier`'s weights, as prediction gives them."""
        own = {name.removeprefix(TRUNK): array for name, array in weights.items() if name.startswith(TRUNK)}
        features, tensors = self(trunk, own, np.arange(len(self.scans)), exact=True), head_of(weights)
        load_weights(head := RidgeHead(features.shape[1], len(tensors["coefficients"])), tensors)
        return head(torch.from_numpy(features)).softmax(dim=1).numpy()
