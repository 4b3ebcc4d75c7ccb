"""Time and accuracy of octfl with wrong labels, against standard FedAvg of ResNet-18 with every label right."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from benchmarks.baseline.contest import time_baseline, time_octfl
from benchmarks.support.commands import devices
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, print_table

SEEDS = (4,)
_PROGRAMS = [
    ("concord-fast", "local"),
    ("baseline", "local"),
    ("concord-fast", "nvflare"),
    ("baseline", "nvflare"),
]


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, device, (program, engine) in product(seeds, devices(), _PROGRAMS):
        yield {"device": device, "data": "octdl", "program": program, "engine": engine, "seed": seed}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """Both sides get the same split, because it does not depend on the noise rate."""
    if case["program"] == "baseline":
        federation = four_sites(data / case["data"], scratch, case["seed"], rate=0)
        return time_baseline(federation, scratch, case["engine"], case["device"], "resnet18", rounds=20)
    federation = four_sites(data / case["data"], scratch, case["seed"], rate=0.4)
    return time_octfl(federation, scratch, case["engine"], case["device"], case["program"], seed=case["seed"])


def report(rows: list[Row]) -> None:
    lines = [
        [*row["case"].values(), f"{row['seconds']:.0f} s", f"{row['accuracy']:.1%}", row["other_cores"]] for row in rows
    ]
    print_table(["device", "data", "program", "engine", "seed", "time", "accuracy", "cores busy elsewhere"], lines)
    seconds = {tuple(row["case"].values()): row["seconds"] for row in rows}
    leads = [
        [device, data, engine, seed, f"{seconds[device, data, 'baseline', engine, seed] / time:.1f}"]
        for (device, data, program, engine, seed), time in seconds.items()
        if program == "concord-fast" and (device, data, "baseline", engine, seed) in seconds
    ]
    print_table(["device", "data", "engine", "seed", "baseline / concord-fast"], leads)
