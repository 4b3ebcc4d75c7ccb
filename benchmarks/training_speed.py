"""The same FedAvg in octfl and in the baseline: one network, with the same weights, scans, batch size and rounds."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import octfl
from benchmarks.baseline import script
from benchmarks.baseline.contest import time_baseline, time_octfl
from benchmarks.support.commands import devices
from benchmarks.support.results import Case, Row, print_table

SEEDS = ()
_BACKBONE = "resnet18-lite"
_ROUNDS = 10


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for device, engine, program in product(devices(), ("local", "nvflare"), ("octfl", "baseline")):
        yield {"device": device, "program": program, "engine": engine}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    federation = scratch / "fed"
    octfl.split_data(data / "kermany", out=federation, rate=0)
    if case["program"] == "baseline":
        return time_baseline(federation, scratch, case["engine"], case["device"], _BACKBONE, _ROUNDS)
    return time_octfl(
        federation,
        scratch,
        case["engine"],
        case["device"],
        "fedavg",
        backbone=_BACKBONE,
        rounds=_ROUNDS,
        prepare="paper",
        frozen_stages=0,
        closed_form_head="false",
        rate_decay=1,
        image_size=script.IMAGE_SIZE,
        batch_size=script.BATCH_SIZE,
        learning_rate=script.LEARNING_RATE,
        weight_decay=script.WEIGHT_DECAY,
        secure_aggregation="false",
    )


def report(rows: list[Row]) -> None:
    lines = [[*row["case"].values(), f"{row['seconds']:.0f} s", f"{row['accuracy']:.1%}"] for row in rows]
    print_table(["device", "program", "engine", "time", "accuracy"], lines)
