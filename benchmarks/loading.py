"""Reading 10,000 and 100,000 scans, as a site does when a job starts: time, memory, cores, and the second start.

The scans are synthetic JPEGs of Kermany's usual size, each with pixels of its own, and a label table. Each start is a
new process. Its time leaves out Python's imports, and includes starting the decoding processes. The files have just
been written, so they come from the page cache if memory allows.
"""

import contextlib
import io
import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from benchmarks.support.results import Case, Row, print_table
from octfl.common.seeds import stream
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import CLASSES, phantom
from octfl.data.records import Preparation
from octfl.storage.files import save_csv

SEEDS = ()
PREPARATION = Preparation("retina", 80)
_KINDS = 500


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for scans in (10_000, 100_000):
        yield {"scans": scans}


def write_scans(folder: Path, count: int) -> None:
    """Encoding would take as long as the benchmark, so JPEGs are varied by their first quantisation steps instead."""
    rows = [("file", "label", "patient")]
    for kind in range(min(_KINDS, count)):
        label = CLASSES[kind % len(CLASSES)]
        encoded = io.BytesIO()
        Image.fromarray(phantom(label, stream(kind))).resize((512, 496)).save(encoded, "JPEG", quality=90)
        content = bytearray(encoded.getvalue())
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
    began = time.perf_counter()
    cpu_before = _cpu_seconds()
    cache = Cache(folder / "cache")
    scans = take_inventory(folder / "data", cache, preparation=PREPARATION).scans
    prepared_images(cache, PREPARATION, scans)
    seconds = time.perf_counter() - began
    cpu = _cpu_seconds() - cpu_before
    distinct = len({scan.pixel_hash for scan in scans if scan.label})
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu, "distinct": distinct}))


def watched_start(folder: Path) -> dict[str, Any]:
    """`start` in a new process, with the peak of its whole tree's resident memory."""
    command = [sys.executable, "-m", "benchmarks.loading", str(folder)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        peak = idle = int(process.stdout.readline())
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        return json.loads(process.stdout.read()) | {"mib": round((peak - idle) / 2**20)}


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    scans = case["scans"]
    write_scans(scratch / "data", scans)
    first = watched_start(scratch)
    second = watched_start(scratch)
    if {first["distinct"], second["distinct"]} != {scans}:
        raise SystemExit(f"Expected {scans} distinct labelled scans, and found {first['distinct']}.")
    return {
        "first_seconds": round(first["seconds"], 2),
        "second_seconds": round(second["seconds"], 2),
        "cores_used": round(first["cpu_seconds"] / first["seconds"], 2),
        "peak_mib_above_idle": max(first["mib"], second["mib"]),
    }


def report(rows: list[Row]) -> None:
    keys = ("first_seconds", "second_seconds", "cores_used", "peak_mib_above_idle")
    lines = [[row["case"]["scans"], *(row[key] for key in keys)] for row in rows]
    print_table(["scans", "first start, s", "second start, s", "cores used", "memory above idle, MiB"], lines)


if __name__ == "__main__":  # the process that `watched_start` starts
    start(Path(sys.argv[1]))
