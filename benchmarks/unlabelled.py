"""Accuracy with one patient in ten labelled: `sage` against `fedavg`, and `concord-fast` with and without the rest."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import octfl
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from octfl.experiments.split.truth import read_truth

SEEDS = (4, 5)
_TRAINING = {"image_size": 48, "rounds": 8, "evaluate_every": 8, "secure_aggregation": False}
_RUNS: dict[str, dict[str, Any]] = {
    "fedavg": {"method": "fedavg", **_TRAINING},
    "fedavg, as many steps as sage": {"method": "fedavg", "local_epochs": 4, **_TRAINING},
    "sage": {"method": "sage", **_TRAINING},
    "concord-fast, labelled scans alone": {"method": "concord-fast", "use_unlabelled": False},
    "concord-fast": {"method": "concord-fast"},
}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    """The methods that train a network run only on the first seed."""
    for seed, data, run in product(seeds, ("octdl", "kermany"), _RUNS):
        if seed == seeds[0] or _RUNS[run]["method"] == "concord-fast":
            yield {"data": data, "seed": seed, "run": run}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    federation = four_sites(data / case["data"], scratch, case["seed"], rate=0, noisy_share=0, labelled_share=0.1)
    run = scratch / "run"
    summary = octfl.simulate(federation, out=run, engine="local", seed=case["seed"], threads=1, **_RUNS[case["run"]])
    truth = read_truth(federation)
    right = [
        entry["new"] == truth[state.name, entry["file"], entry["frame"]]
        for state in (run / "sites").iterdir()
        for entry in octfl.audit_entries(state)
        if entry["action"] == "propose" and entry["old"] is None
    ]
    unlabelled = len(list(federation.glob("*/unlabelled/*")))
    return summary["test"] | {"proposed": len(right), "right": sum(right), "unlabelled": unlabelled}


def report(rows: list[Row]) -> None:
    counts = ("unlabelled", "proposed", "right")
    lines = []
    for key, runs in grouped(rows, "data", "run").items():
        accuracies = ", ".join(f"{run['accuracy']:.1%}" for run in runs)
        totals = [sum(run[count] for run in runs) for count in counts]
        lines.append([*key, accuracies, mean_percent(runs, "macro_f1"), *totals])
    print_table(["data", "run", "accuracy by seed", "macro-F1", *counts], lines)
