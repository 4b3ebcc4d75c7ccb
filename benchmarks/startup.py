"""Time and peak memory of the commands that need no neural network, each in a process of its own."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import octfl
from benchmarks.common import WITH_PEAK_MEMORY, measure_once, parser, phantom_federation, print_table, recorded
from octfl.storage.files import shipped

COMMANDS = {  # with the exit status of each; they run in a folder that `lay_out` has filled
    "--help": 0,
    "methods": 0,
    "simulate fed --method fedavg --set roundz=2 --out new": 2,
    "job export --method fedavg --set roundz=2 --out new": 2,
    "bench kermany --set roundz=2 --out new": 2,
    "job export --method oct-fedsir --out new": 0,
    "data check fed/site-1": 0,
    "data split fed/site-1 --sites 2 --out new": 0,
    "labels export run/sites/site-1": 0,
    "audit verify run/sites/site-1": 0,
    "audit show run/sites/site-1": 0,
    "audit export run/sites/site-1": 0,
    "report run": 0,
    "provision project.yml --out new": 0,
    "site init kits/hospital-a --data fed/site-1": 0,
}
_REPEATS = 5


def lay_out(folder: Path, federation: Path) -> None:
    """Give `folder` what the commands read: a federation, a finished run, a project and its kits."""
    (folder / "fed").symlink_to(federation.absolute())
    settings: dict[str, Any] = {"rounds": 1, "image_size": 32, "weights": "none", "device": "cpu"}
    octfl.simulate(federation, out=folder / "run", method="fedavg", engine="local", **settings)
    octfl.provision(shutil.copy(shipped("site_templates") / "project.yml", folder), out=folder / "kits")


def _once(folder: Path, command: str) -> tuple[float, float, float]:
    """One command's seconds, CPU seconds with its children's, and peak memory in MiB."""
    shutil.rmtree(folder / "new", ignore_errors=True)
    (folder / "kits/hospital-a/local/site.yaml").unlink(missing_ok=True)
    began, before = time.perf_counter(), os.times()
    done = subprocess.run([sys.executable, "-c", WITH_PEAK_MEMORY, *command.split()], cwd=folder, capture_output=True)
    seconds, after = time.perf_counter() - began, os.times()
    if done.returncode != COMMANDS[command]:
        sys.exit(done.stderr.decode())
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, cpu, int(done.stderr.split()[-1]) / 1024


def measure(work: Path, scans: int) -> dict[str, Any]:
    """Each command's medians over five runs, with the scans already in the cache."""
    federation, commands = phantom_federation(work, scans, 3), {}
    with TemporaryDirectory(dir=work) as scratch:
        lay_out(Path(scratch), federation)
        for command in COMMANDS:
            seconds, cpu, peak = map(
                median, zip(*(_once(Path(scratch), command) for _ in range(_REPEATS)), strict=True)
            )
            commands[command] = {"seconds": round(seconds, 2), "cpu_seconds": round(cpu, 2), "peak_mib": round(peak)}
    return {"commands": commands}


def main() -> None:
    """Measure what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--results", default="startup", help="a name in results/, or an absolute path")
    given = arguments.parse_args()
    measure_once(given.results, {"scans": 192}, lambda scans: measure(given.work, scans))
    print_table(
        ["command", "seconds", "CPU seconds", "peak memory, MiB"],
        [
            [f"`{name}`", *map(str, cost.values())]
            for row in recorded(given.results)
            for name, cost in row["commands"].items()
        ],
    )


if __name__ == "__main__":
    main()
