"""The label check on 16,200 phantoms with right labels, and its cost after the features at that size and a tenth."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.data.phantoms import write_phantoms


def check(federation: Path) -> dict[str, Any]:
    """One whole check in this process, audit logs included, with the libraries loaded beforehand."""
    octfl.list_methods()
    simulate, idle = octfl.simulate, psutil.Process().memory_info().rss
    with TemporaryDirectory(dir=federation.parent) as scratch:
        began = time.monotonic()
        sites = simulate(federation, out=Path(scratch, "run"), method="label-check", engine="local")["sites"]
        seconds = time.monotonic() - began
    return {
        "seconds": round(seconds, 1),
        "mib_above_idle": round((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle) / 2**20),
        "sites": [
            [site["samples"], site["verdict"], site["evidence"]["log_likelihood_gain"]] for site in sites.values()
        ],
        "edits": sum(site["edits"] for site in sites.values()),
    }


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--warm-only", action="store_true", help="fill the cache, and measure nothing")
    given = arguments.parse_args()

    def measure(scans: int) -> dict[str, Any]:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            return fresh.submit(check, given.work / f"phantom-sites-{scans}").result()

    for scans in (1620, 16200):
        if not (federation := given.work / f"phantom-sites-{scans}").exists():
            write_phantoms(given.work / f"phantoms-{scans}", scans // 4, seed=1)
            octfl.split_data(
                given.work / f"phantoms-{scans}", out=federation, sites=3, alpha=1000, noisy_share=0, test_share=0
            )
            measure(scans)
        if not given.warm_only:
            measure_once("label-check-cost", {"scans": scans}, measure)
    rows = [
        [
            row["case"]["scans"],
            ", ".join(f"{v} ({n})" for n, v, _ in row["sites"]),
            row["edits"],
            f"{row['seconds']} s",
            f"{row['mib_above_idle']} MiB",
        ]
        for row in recorded("label-check-cost")
    ]
    print_table(["scans", "verdicts (scans)", "edits", "time", "peak memory above idle"], rows)


if __name__ == "__main__":
    main()
