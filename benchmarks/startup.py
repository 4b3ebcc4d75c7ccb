"""Time and peak memory of the commands that need no neural network, each in a process of its own."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import octfl
from benchmarks.support.commands import octfl_cost
from benchmarks.support.phantoms import phantom_federation
from benchmarks.support.results import Case, Row, print_table
from octfl.storage.files import shipped

SEEDS = ()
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


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    yield {"scans": 192}


def _cost(command: str, folder: Path) -> dict[str, float]:
    """Run a command, after removing what the one before it wrote."""
    shutil.rmtree(folder / "new", ignore_errors=True)
    (folder / "kits/hospital-a/local/site.yaml").unlink(missing_ok=True)
    return octfl_cost(command, folder, COMMANDS[command])


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    """Take each command's medians over several runs."""
    lay_out(scratch, phantom_federation(scratch, case["scans"], 3))
    commands = {}
    for command in COMMANDS:
        costs = [_cost(command, scratch) for _ in range(_REPEATS)]
        commands[command] = {key: median(cost[key] for cost in costs) for key in ("seconds", "peak_mib")}
    return {"commands": commands}


def report(rows: list[Row]) -> None:
    lines = [[name, cost["seconds"], cost["peak_mib"]] for row in rows for name, cost in row["commands"].items()]
    print_table(["command", "seconds", "peak, MiB"], lines)
