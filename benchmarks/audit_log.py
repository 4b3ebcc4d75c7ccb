"""Time and peak memory of the audit commands on a log of a million entries. A log a tenth as long shows what grows."""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.common import WITH_PEAK_MEMORY, measure_once, parser, print_table, recorded
from benchmarks.large_state import write_state


def run(*arguments: object) -> dict[str, float]:
    """One whole command, Python's start included. It must succeed."""
    command, began = [sys.executable, "-c", WITH_PEAK_MEMORY, *map(str, arguments)], time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {"seconds": round(time.perf_counter() - began, 1), "peak_mib": round(int(done.stderr.split()[-1]) / 1024)}


def measure(work: Path, scans: int, entries: int) -> dict[str, Any]:
    """Write a state, which stays in the page cache, and run each command on it once."""
    state = work / f"audit-log-{scans}-{entries}"
    shutil.rmtree(state, ignore_errors=True)
    latest, heads = write_state(state, scans, entries).run, state / "audit-heads.jsonl"
    size = round((state / "audit.jsonl").stat().st_size / 2**20)
    commands = {
        "audit verify --heads": run("audit", "verify", state, "--heads", heads),
        "labels export --heads": run("labels", "export", state, "--heads", heads),
        "audit export": run("audit", "export", state),
        "audit revert --run": run("audit", "revert", state, "--run", latest, "--by", "benchmark", "--reason", "timing"),
    }
    shutil.rmtree(state)
    return {"log_mib": size, "commands": commands}


def main() -> None:
    """Measure what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--scans", type=int, default=100_000)
    arguments.add_argument("--entries", type=int, default=1_000_000)
    arguments.add_argument("--results", default="audit-log", help="a name in results/, or an absolute path")
    given = arguments.parse_args()
    for part in (10, 1):
        case = {"scans": given.scans // part, "entries": given.entries // part}
        measure_once(given.results, case, lambda **case: measure(given.work, **case))
    print_table(
        ["command", "scans", "entries", "log, MiB", "seconds", "peak memory, MiB"],
        [
            [f"`{name}`", *(f"{n:,}" for n in (*row["case"].values(), row["log_mib"], *cost.values()))]
            for row in recorded(given.results)
            for name, cost in row["commands"].items()
        ],
    )


if __name__ == "__main__":
    main()
