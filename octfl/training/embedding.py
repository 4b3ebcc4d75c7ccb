"""A frozen trunk's features, computed once for each scan and cached."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load, save

from octfl.common.aborting import stop_if_aborted
from octfl.common.errors import InputError
from octfl.common.progress import in_batches
from octfl.common.seeds import draw_seed, stream
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cache.store import ArrayStore, Cache, Rows
from octfl.data.records import BAND, ImageKey, Scan
from octfl.models.frozen import FROZEN, split_trunk
from octfl.models.heads import Head, head_of, head_shapes
from octfl.models.saved import model_hash
from octfl.models.trunks import feature_count, new_trunk, pool_all
from octfl.models.weights import Weights, load_weights, seeded
from octfl.storage.files import write_atomic
from octfl.training.device import Compute

_BATCH = {"cpu": 16, "cuda": 128}
_EXACT = "exact"
_TRUNK_FILE = "trunk.safetensors"


@dataclass(frozen=True)
class View:
    """One of a scan's augmented views. It depends on nothing but the scan's pixels, so its features can be cached."""

    augmentations: tuple[str, ...]
    number: int

    @property
    def name(self) -> str:
        """The view's part of a store's name."""
        return "+".join((f"view{self.number}", *self.augmentations))

    def of(self, scans: Sequence[Scan], images: torch.Tensor) -> torch.Tensor:
        """Augment the `images`, (B, 1, H, W), of these scans."""
        from octfl.data.preprocess.augment import augmenter  # MONAI is slow to import

        views = []
        for scan, image in zip(scans, images.split(1), strict=True):
            seed = draw_seed(stream(scan.pixel_hash, self.number))
            views.append(augmenter(self.augmentations, seed)(image))
        return torch.cat(views)


def feature_store(cache: Cache, trunk: str, weights_hash: str, precision: str, view: View | None = None) -> ArrayStore:
    """Open the store of a trunk's features, by `BAND.key`.

    Args:
        weights_hash: The `model_hash` of the trunk's weights.
        precision: The `Compute.precision` that makes the features, which are then stored as float16. With `exact` they
            are made and stored in float32.
        view: Unset, the features are those of the scans as they are.
    """
    name = f"features-{trunk.removeprefix('timm:')}-{weights_hash[:16]}-{precision}"
    if view:
        name += f"-{view.name}"
    return ArrayStore(cache, name, (feature_count(trunk),), np.float32 if precision == _EXACT else np.float16)


def _key(scan: Scan) -> ImageKey:
    return BAND.key(scan.pixel_hash, scan.depth)


def _loaded_trunk(trunk: str, weights: Weights, compute: Compute) -> torch.nn.Module:
    with seeded(0):
        network = new_trunk(trunk)
    load_weights(network, weights)
    return compute.place(network)


def _embedded(network: torch.nn.Module, images: torch.Tensor, compute: Compute, *, exact: bool) -> np.ndarray:
    features = []
    for batch in images.split(_BATCH[compute.device.type]):
        stop_if_aborted()
        with torch.inference_mode():
            with nullcontext() if exact else compute.autocast():
                maps = network(batch)
            features.append(pool_all(maps) if exact else pool_all(maps).half())
    return torch.cat(features).cpu().numpy()


def features_of(trunk: str, weights: Weights, bands: np.ndarray, compute: Compute) -> Rows:
    """The features of a few images, (N, H, W) as `BAND` prepares them, without any cache."""
    features = _embedded(_loaded_trunk(trunk, weights, compute), compute.images(bands), compute, exact=False)
    return Rows(features, np.arange(len(features)))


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
        for weights_hash, held in self.trunks.items():
            if held is weights:
                return weights_hash
        weights_hash = model_hash(weights)
        self.trunks[weights_hash] = weights
        return weights_hash

    def store_trunk(self, weights: Weights) -> None:
        """Keep a trunk's weights in the cache for later runs, in place of any earlier trunk's."""
        self.keep_trunk(weights)
        write_atomic(self.cache.folder / _TRUNK_FILE, save(weights))

    def recall_trunk(self, weights_hash: str) -> bool:
        """Whether the trunk with that hash is among `trunks`, once the one in the cache has been added."""
        if weights_hash not in self.trunks:
            with suppress(OSError, SafetensorError):  # a missing or damaged file is replaced when the trunk is sent
                self.keep_trunk(load((self.cache.folder / _TRUNK_FILE).read_bytes()))
        return weights_hash in self.trunks

    def __call__(
        self, trunk: str, weights: Weights, numbers: np.ndarray, *, exact: bool = False, lenient: bool = False
    ) -> np.ndarray:
        """Shape (N, D), for the scans of those `numbers`: float16, or if `exact` in float32 throughout.

        If `lenient`, features that are not finite are no error, and are given as zeros.
        """
        scans = [self.scans[i] for i in numbers]
        keys = [_key(scan) for scan in scans]
        weights_hash = self.keep_trunk(weights)
        store = self._store(trunk, weights_hash, exact=exact)
        not_finite = self._fill(trunk, weights_hash, scans, exact=exact, lenient=lenient)
        if not not_finite:
            return store.rows(keys)[:]
        features = np.zeros((len(scans), feature_count(trunk)), np.float32 if exact else np.float16)
        usable = [i for i, key in enumerate(keys) if key not in not_finite]
        if usable:
            features[usable] = store.rows([keys[i] for i in usable])[:]
        return features

    def has_features(self, trunk: str, weights_hash: str, views: Sequence[View | None], *, exact: bool = False) -> bool:
        """Whether `rows` can give these views of all the scans: they are cached, or the trunk is among `trunks`."""
        if weights_hash in self.trunks:
            return True
        keys = [_key(scan) for scan in self.scans]
        return not any(self._store(trunk, weights_hash, view, exact=exact).missing(keys) for view in views)

    def rows(self, trunk: str, weights_hash: str, view: View | None = None, *, exact: bool = False) -> Rows:
        """The features of all the scans, or of a view of each, which stay on disk until they are read."""
        if not self.scans:
            return Rows(np.zeros((0, feature_count(trunk)), np.float16), np.arange(0))
        if weights_hash in self.trunks:
            self._fill(trunk, weights_hash, self.scans, view, exact=exact)
        return self._store(trunk, weights_hash, view, exact=exact).rows([_key(scan) for scan in self.scans])

    def _store(self, trunk: str, weights_hash: str, view: View | None = None, *, exact: bool = False) -> ArrayStore:
        return feature_store(self.cache, trunk, weights_hash, _EXACT if exact else self.compute.precision, view)

    def _fill(
        self,
        trunk: str,
        weights_hash: str,
        scans: Sequence[Scan],
        view: View | None = None,
        *,
        exact: bool,
        lenient: bool = False,
    ) -> set[ImageKey]:
        """Cache the features that are missing. Returns the keys of those that are not finite, if `lenient`."""
        store = self._store(trunk, weights_hash, view, exact=exact)
        by_key = {_key(scan): scan for scan in scans}
        missing = store.missing(by_key)
        uncached = [scan for key, scan in by_key.items() if key in missing]
        not_finite: set[ImageKey] = set()
        if not uncached:
            return not_finite
        network = _loaded_trunk(trunk, self.trunks[weights_hash], self.compute)
        for chunk, bands in self.prepared_chunks(uncached, self.compute.device.type):
            images = self.compute.images(bands)
            features = _embedded(network, view.of(chunk, images) if view else images, self.compute, exact=exact)
            finite = np.isfinite(features).all(axis=1)
            if not (lenient or finite.all()):
                raise InputError(f"{trunk} gives features that are not finite. Check the file of its weights.")
            store.add({_key(chunk[i]): features[i] for i in np.flatnonzero(finite).tolist()})
            not_finite |= {_key(chunk[i]) for i in np.flatnonzero(~finite).tolist()}
        self.cache.trim()
        return not_finite

    def prepared_chunks(self, scans: Sequence[Scan], device_type: str) -> Iterator[tuple[Sequence[Scan], np.ndarray]]:
        """Yield the scans in chunks, with their images. For a GPU, the next chunk is decoded while this one is used."""
        size = 16 * _BATCH[device_type]
        chunks = in_batches(scans, size, f"Embedding {self.folder.name}")
        if device_type == "cpu":  # decoding takes every core, and so does the network
            prepare_scans(self.folder, scans, self.cache, BAND)
            yield from ((chunk, prepared_images(self.cache, BAND, chunk)[:]) for chunk in chunks)
            return
        with ThreadPoolExecutor(1, thread_name_prefix="decoding") as decoder:
            context = copy_context()  # it holds the job's abort signal
            upcoming = decoder.submit(context.run, self._prepared, scans[:size])
            for number, chunk in enumerate(chunks, start=1):
                bands = upcoming.result()
                following = scans[number * size : (number + 1) * size]
                if following:
                    upcoming = decoder.submit(context.run, self._prepared, following)
                yield chunk, bands

    def bands(self, numbers: np.ndarray) -> np.ndarray:
        """The scans of those `numbers`, as the trunk is given them: (N, H, W) in uint8."""
        return self._prepared([self.scans[i] for i in numbers])

    def _prepared(self, scans: Sequence[Scan]) -> np.ndarray:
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
