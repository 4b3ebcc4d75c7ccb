"""Unlabelled scans for the coordinator's own use: a folder of its own, or phantoms."""

import numpy as np

from octfl.common.errors import InputError
from octfl.common.seeds import stream
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import CLASSES, phantom
from octfl.federation.config import CoordinatorConfig
from octfl.federation.settings import RunSettings

_FEWEST = 16


def public_images(config: CoordinatorConfig, name: str, settings: RunSettings, most: int) -> np.ndarray:
    """At most `most` prepared scans, (N, H, W) in uint8. One seed always gives the same ones."""
    folder = config.source("public_data", name)
    rng = stream(settings.seed, "public images")
    if isinstance(folder, str):
        from octfl.data.preprocess.transforms import PrepareScan  # MONAI is slow to import

        prepare = PrepareScan(settings.preparation)
        return np.stack([prepare(phantom(CLASSES[i % len(CLASSES)], rng) / np.float32(255)) for i in range(most)])
    cache = Cache(config.cache_folder)
    scans = take_inventory(folder, cache, preparation=settings.preparation).scans
    if len(scans) < _FEWEST:
        raise InputError(f"{folder} holds {len(scans)} scans, and 'public_data' needs at least {_FEWEST}. Add more.")
    if config.test:
        tested = {scan.pixel_hash for scan in take_inventory(config.test, cache).scans}
        leaked = [scan.file for scan in scans if scan.pixel_hash in tested]
        if leaked:
            raise InputError(f"{folder / leaked[0]} is also in the test set. Give 'public_data' other scans.")
    return prepared_images(cache, settings.preparation, scans)[rng.permutation(len(scans))[:most]]
