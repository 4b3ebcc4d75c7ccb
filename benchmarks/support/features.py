"""The label check's features of a data folder's scans."""

from pathlib import Path

import numpy as np

from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import Scan
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder


def scans_of(folder: Path) -> list[Scan]:
    """List a data folder's scans."""
    return list(take_inventory(folder, Cache(user_cache())).scans)


def features_of(folder: Path, scans: list[Scan]) -> np.ndarray:
    """Compute the default trunk's features, with one row for each scan."""
    embed = Embedder(folder, scans, Cache(user_cache()), choose_compute("auto"))
    return embed(DINOV2, trunk_weights(DINOV2, "imagenet"), np.arange(len(scans)))
