"""The cost of the label check as a whole command, once the features are cached.

The scans are tiny stand-ins, two for each patient, and the cache holds made-up features of four classes. The first site
has 40% wrong labels.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support.commands import octfl_cost
from benchmarks.support.results import Case, Row, print_table
from octfl.common.seeds import stream
from octfl.data.cache.contents import image_store
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import CLASSES, phantom
from octfl.data.preprocess.retina import prepare
from octfl.data.records import BAND
from octfl.models.saved import model_hash
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2, feature_count
from octfl.storage.files import save_csv
from octfl.training.device import choose_compute
from octfl.training.embedding import feature_store

SEEDS = ()
_CHUNK = 5000


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for scans in ([500] * 4, [10_000, 500, 500], [100_000, 500, 500]):
        yield {"method": "label-check", "scans": scans}


def _write_site(site: Path, scans: int, rate: float, cache: Cache) -> None:
    """Write a site's files and table, and fill the cache with their prepared images and features."""
    rng = stream(0, site.name, scans)
    true = rng.integers(4, size=scans // 2).repeat(2)
    given = np.where(rng.random(scans) < rate, (true + rng.integers(1, 4, scans)) % 4, true)
    table = [("file", "label", "patient")]
    for number, label in enumerate(given):
        file = f"{number // 1000:03}/{number:06}.png"
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(site / file, compress_level=0)
        table.append((file, CLASSES[label], f"{site.name}-{number // 2}"))
    save_csv(site / "labels.csv", table)

    keys = [BAND.key(scan.pixel_hash, None) for scan in take_inventory(site, cache).scans]
    image = prepare(phantom("NORMAL", rng) / np.float32(255), BAND)
    image_store(cache, BAND).add(dict.fromkeys(keys, image))
    class_means = stream(0, "means").normal(0, 0.08, (4, feature_count(DINOV2)))
    weights_hash = model_hash(trunk_weights(DINOV2, "imagenet"))
    features = feature_store(cache, DINOV2, weights_hash, choose_compute("auto").precision)
    for start in range(0, scans, _CHUNK):
        part = slice(start, start + _CHUNK)
        features.add(dict(zip(keys[part], rng.normal(class_means[true[part]]), strict=True)))


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    for number, scans in enumerate(case["scans"], start=1):
        _write_site(scratch / f"fed/site-{number}", scans, 0.4 if number == 1 else 0, Cache(scratch / "cache"))
    command = f"simulate fed --method {case['method']} --engine local --set secure_aggregation=false --out run"
    cost = octfl_cost(command, scratch)
    sites = json.loads((scratch / "run/summary.json").read_text())["sites"]
    return {**cost, "edits": sum(site["edits"] for site in sites.values())}


def report(rows: list[Row]) -> None:
    lines = [[row["case"]["scans"], row["seconds"], row["peak_mib"], row["edits"]] for row in rows]
    print_table(["scans by site", "seconds", "peak, MiB", "edits"], lines)
