"""The label check on 16,200 phantoms with right labels, and its cost after the features at that size and a tenth."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import octfl
from benchmarks.common import measure_once, parser, phantom_federation, print_table, recorded
from octfl.methods import find_method, method_names


def check(federation: Path) -> dict[str, Any]:
    """One whole check in this process, audit logs included, with the libraries loaded beforehand."""
    import_module("octfl.experiments.simulation.launch")
    for name in method_names():
        find_method(name)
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
    work = parser(__doc__, data=False).parse_args().work

    def measure(scans: int) -> dict[str, Any]:
        for _ in ("to fill the cache", "to measure"):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                found = fresh.submit(check, phantom_federation(work, scans, 3)).result()
        return found

    for scans in (1620, 16200):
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
