"""The cost of the label check and of `concord-fast` once the features are cached, as whole commands.

The scans are tiny stand-ins, two to a patient, and the cache is filled with made-up features of four classes. The
first site has 40% wrong labels.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import WITH_PEAK_MEMORY, measure_once, parser, print_table, recorded
from octfl.common.seeds import stream
from octfl.data.cache.contents import image_store
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import CLASSES, phantom
from octfl.data.preprocess.retina import prepare
from octfl.data.records import BAND
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2, feature_count
from octfl.storage.files import save_csv
from octfl.training.embedding import feature_store

LAYOUTS = ([500] * 4, [10_000, 500, 500], [100_000, 500, 500])
_CHUNK = 5000


def _write_site(site: Path, scans: int, rate: float, cache: Cache) -> None:
    rng, means = stream(0, site.name, scans), stream(0, "means").normal(0, 0.08, (4, feature_count(DINOV2)))
    true, files = rng.integers(4, size=scans // 2).repeat(2), [f"{i // 1000:03}/{i:06}.png" for i in range(scans)]
    given = np.where(rng.random(scans) < rate, (true + rng.integers(1, 4, scans)) % 4, true)
    for file in files:
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(site / file, compress_level=0)
    rows = [
        (file, CLASSES[label], f"{site.name}-{i // 2}")
        for i, (file, label) in enumerate(zip(files, given, strict=True))
    ]
    save_csv(site / "labels.csv", [("file", "label", "patient"), *rows])
    hashes = [scan.pixel_hash for scan in take_inventory(site, cache).scans]
    band = prepare(phantom("NORMAL", rng) / np.float32(255), BAND)
    image_store(cache, BAND).add(dict.fromkeys(hashes, band))
    store = feature_store(cache, DINOV2, trunk_weights(DINOV2, "imagenet"))
    for start in range(0, scans, _CHUNK):
        part = slice(start, start + _CHUNK)
        store.add(dict(zip(hashes[part], rng.normal(means[true[part]]), strict=True)))


def _libraries_mib() -> int:
    """The memory of a process that has only loaded the libraries."""
    code = "import octfl.experiments.simulation.launch, psutil, timm; print(psutil.Process().memory_info().rss)"
    return round(int(subprocess.check_output([sys.executable, "-c", code])) / 2**20)


def measure(work: Path, method: str, scans: list[int]) -> dict[str, Any]:
    """One whole command on the local engine, with Python's start, the audit logs and the report."""
    folder = work / f"cost-{'-'.join(map(str, scans))}"
    if not (folder / "done").exists():
        for number, count in enumerate(scans):
            _write_site(folder / f"fed/site-{number + 1}", count, 0 if number else 0.4, Cache(folder / "cache"))
        (folder / "done").touch()
    with TemporaryDirectory(dir=work) as scratch:
        command = ["simulate", str(folder / "fed"), f"--method={method}", "--engine=local", f"--out={scratch}/run"]
        began, environment = time.perf_counter(), os.environ | {"OCTFL_CACHE": str(folder / "cache")}
        done = subprocess.run(
            [sys.executable, "-c", WITH_PEAK_MEMORY, *command], env=environment, capture_output=True, check=True
        )
        seconds, sites = time.perf_counter() - began, json.loads(Path(scratch, "run/summary.json").read_text())["sites"]
    return {
        "seconds": round(seconds, 1),
        "peak_mib": round(int(done.stderr.split()[-1]) / 1024),
        "libraries_mib": _libraries_mib(),
        "verdicts": [site["verdict"] for site in sites.values()],
        "edits": sum(site["edits"] for site in sites.values()),
    }


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    work = parser(__doc__, data=False).parse_args().work.absolute()
    for scans in LAYOUTS:
        for method in ("label-check", "concord-fast"):
            measure_once("label-check-cost", {"method": method, "scans": scans}, lambda **case: measure(work, **case))
    rows: list[list[object]] = [
        [
            " + ".join(f"{count:,}" for count in row["case"]["scans"]),
            f"`{row['case']['method']}`",
            f"{row['seconds']} s",
            f"{row['peak_mib']:,} MiB",
            f"{row['peak_mib'] - row['libraries_mib']:,} MiB",
            f"{row['edits']:,}",
        ]
        for row in recorded("label-check-cost")
    ]
    print_table(["scans by site", "method", "time", "peak memory", "without the libraries", "edits"], rows)


if __name__ == "__main__":
    main()
