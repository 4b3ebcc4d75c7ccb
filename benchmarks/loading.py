"""Reading 10,000 and 100,000 scans, as a site does when a job starts: time, memory, cores, and the second start.

The scans are synthetic JPEGs of Kermany's usual size, each with pixels of its own, and a label table. Each start is a
new process. Its time leaves out Python's imports, and includes starting the decoding processes. The files have just
been written, so they come from the page cache if memory allows.

    python -m benchmarks.loading --work scratch
"""

import contextlib
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.common.seeds import stream
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import CLASSES, phantom
from octfl.data.records import Preparation
from octfl.storage.files import save_csv

PREPARATION = Preparation("retina", 80)
_KINDS = 500


def write_scans(folder: Path, count: int) -> None:
    """Encoding would take as long as the benchmark, so JPEGs are varied by their first quantisation steps instead."""
    rows = [("file", "label", "patient")]
    for kind in range(min(_KINDS, count)):
        label = CLASSES[kind % len(CLASSES)]
        Image.fromarray(phantom(label, stream(kind))).resize((512, 496)).save(out := io.BytesIO(), "JPEG", quality=90)
        content = bytearray(out.getvalue())
        steps = content.index(b"\xff\xdb") + 6
        (folder / f"{kind}").mkdir(parents=True)
        for variant, number in enumerate(range(kind, count, _KINDS)):
            content[steps : steps + 3] = 2 + variant % 8, 2 + variant // 8 % 8, 2 + variant // 64
            (folder / f"{kind}/{number}.jpeg").write_bytes(content)
            rows.append((f"{kind}/{number}.jpeg", label, f"{kind}-{variant // 10}"))
    save_csv(folder / "labels.csv", rows)


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def start(folder: Path) -> None:
    """One start, in this process. It prints its idle memory first, and its results last."""
    print(psutil.Process().memory_info().rss, flush=True)
    began, cpu = time.perf_counter(), _cpu_seconds()
    cache = Cache(folder / "cache")
    scans = take_inventory(folder / "data", cache, preparation=PREPARATION).scans
    prepared_images(cache, PREPARATION, scans)
    seconds, cpu = time.perf_counter() - began, _cpu_seconds() - cpu
    distinct = len({scan.pixel_hash for scan in scans if scan.label})
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu, "distinct": distinct}))


def watched_start(folder: Path) -> dict[str, Any]:
    """`start` in a new process, with the peak of its whole tree's resident memory."""
    command = [sys.executable, "-m", "benchmarks.loading", "--start", "--work", str(folder)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        peak = idle = int(process.stdout.readline())
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.2)
        return json.loads(process.stdout.read()) | {"mib": round((peak - idle) / 2**20)}


def measure(work: Path, scans: int) -> dict[str, Any]:
    """A first and a second start on `scans` new scans, which are then deleted."""
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        write_scans(Path(scratch, "data"), scans)
        first, second = watched_start(Path(scratch)), watched_start(Path(scratch))
    if {first["distinct"], second["distinct"]} != {scans}:
        raise SystemExit(f"Expected {scans} distinct labelled scans, and found {first['distinct']}.")
    return {
        "first_seconds": round(first["seconds"], 2),
        "second_seconds": round(second["seconds"], 2),
        "cores_used": round(first["cpu_seconds"] / first["seconds"], 2),
        "peak_mib_above_idle": max(first["mib"], second["mib"]),
    }


def main() -> None:
    """Measure each size that has no result yet, and print them all."""
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--scans", type=int, nargs="+", default=[10_000, 100_000])
    arguments.add_argument("--start", action="store_true", help="make one start on WORK/data (used internally)")
    given = arguments.parse_args()
    if given.start:
        start(given.work)
        return
    for scans in given.scans:
        measure_once("loading", {"scans": scans}, partial(measure, given.work))
    header = ["scans", "first start", "per scan", "cores used", "memory above idle", "second start", "of the first"]
    rows = [
        [
            f"{row['case']['scans']:,}",
            f"{row['first_seconds']:.1f} s",
            f"{1000 * row['first_seconds'] / row['case']['scans']:.2f} ms",
            f"{row['cores_used']:.2f}",
            f"{row['peak_mib_above_idle']} MiB",
            f"{row['second_seconds']:.2f} s",
            row["second_seconds"] / row["first_seconds"],
        ]
        for row in recorded("loading")
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
