"""Frozen features for the label check, computed once for each scan and cached."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from octfl.common.aborting import stop_if_aborted
from octfl.common.errors import InputError
from octfl.common.progress import in_batches
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.records import BAND, ImageKey, Scan
from octfl.models.frozen import FROZEN, split_trunk
from octfl.models.heads import Head, head_of, head_shapes
from octfl.models.saved import model_hash
from octfl.models.trunks import feature_count, new_trunk, pool_all
from octfl.models.weights import Weights, load_weights, seeded
from octfl.training.device import Compute

_BATCH = {"cpu": 16, "cuda": 128}
_EXACT = "exact"


def feature_store(cache: Cache, trunk: str, weights_hash: str, precision: str) -> ArrayStore:
    """Open the store of a trunk's features, by `BAND.key`.

    Args:
        weights_hash: The `model_hash` of the trunk's weights.
        precision: The `Compute.precision` that makes the features, which are then stored as float16. With `exact` they
            are made and stored in float32.
    """
    name = f"features-{trunk.removeprefix('timm:')}-{weights_hash[:16]}-{precision}"
    return ArrayStore(cache, name, (feature_count(trunk),), np.float32 if precision == _EXACT else np.float16)


def _key(scan: Scan) -> ImageKey:
    return BAND.key(scan.pixel_hash, scan.depth)


@dataclass(frozen=True)
class Embedder:
    """Gives the features of some of a data folder's `scans`. All runs that share the cache share them.

    Attributes:
        trunks: The weights of each trunk that it has been given, by their hash, so that none need be sent twice.
    """

    folder: Path
    scans: Sequence[Scan]
    cache: Cache
    compute: Compute
    trunks: dict[str, Weights] = field(default_factory=dict)

    def keep_trunk(self, weights: Weights) -> str:
        """Add a trunk's weights to `trunks`, and return their hash."""
        weights_hash = model_hash(weights)
        self.trunks[weights_hash] = weights
        return weights_hash

    def __call__(
        self, trunk: str, weights: Weights, numbers: np.ndarray, *, exact: bool = False, lenient: bool = False
    ) -> np.ndarray:
        """Shape (N, D), for the scans of those `numbers`: float16, or if `exact` in float32 throughout.

        If `lenient`, features that are not finite are no error, and are given as zeros.
        """
        scans = [self.scans[i] for i in numbers]
        keys = [_key(scan) for scan in scans]
        precision = _EXACT if exact else self.compute.precision
        store = feature_store(self.cache, trunk, self.keep_trunk(weights), precision)
        missing = store.missing(keys)
        uncached = {key: scan for key, scan in zip(keys, scans, strict=True) if key in missing}
        not_finite: set[ImageKey] = set()
        for chunk, features in self._computed(trunk, weights, list(uncached.values()), exact):
            finite = np.isfinite(features).all(axis=1)
            if not (lenient or finite.all()):
                raise InputError(f"{trunk} gives features that are not finite. Check 'check_weights'.")
            store.add({_key(chunk[i]): features[i] for i in np.flatnonzero(finite).tolist()})
            not_finite |= {_key(chunk[i]) for i in np.flatnonzero(~finite).tolist()}
        if not not_finite:
            return store.rows(keys)[:]
        features = np.zeros((len(scans), feature_count(trunk)), np.float32 if exact else np.float16)
        usable = [i for i, key in enumerate(keys) if key not in not_finite]
        if usable:
            features[usable] = store.rows([keys[i] for i in usable])[:]
        return features

    def _computed(
        self, trunk: str, weights: Weights, scans: list[Scan], exact: bool
    ) -> Iterator[tuple[Sequence[Scan], np.ndarray]]:
        """Pass the scans through the trunk, and yield them in chunks with their features."""
        if not scans:
            return
        prepare_scans(self.folder, scans, self.cache, BAND)
        with seeded(0):
            network = new_trunk(trunk)
        load_weights(network, weights)
        network = self.compute.place(network)
        batch_size = _BATCH[self.compute.device.type]
        for chunk in in_batches(scans, 16 * batch_size, f"Embedding {self.folder.name}"):
            images = self.compute.images(prepared_images(self.cache, BAND, chunk)[:])
            features = []
            for batch in images.split(batch_size):
                stop_if_aborted()
                with torch.inference_mode():
                    with nullcontext() if exact else self.compute.autocast():
                        maps = network(batch)
                    features.append(pool_all(maps) if exact else pool_all(maps).half())
            yield chunk, torch.cat(features).cpu().numpy()
        self.cache.trim()

    def bands(self, numbers: np.ndarray) -> np.ndarray:
        """The scans of those `numbers`, as the trunk is given them: (N, H, W) in uint8."""
        scans = [self.scans[i] for i in numbers]
        prepare_scans(self.folder, scans, self.cache, BAND)
        return prepared_images(self.cache, BAND, scans)[:]

    def classify(self, backbone: str, weights: Weights, head: type[Head], classes: int) -> np.ndarray:
        """Shape (N, C). All scans' probabilities under a `FrozenClassifier`'s weights, as prediction gives them."""
        trunk, _ = split_trunk(weights)
        features = self(backbone.removeprefix(FROZEN), trunk, np.arange(len(self.scans)), exact=True)
        with seeded(0):
            layer = head.sized(features.shape[1], classes, head_shapes(weights))
        load_weights(layer, head_of(weights))
        with torch.inference_mode():
            return layer(torch.from_numpy(features)).softmax(dim=1).numpy()
