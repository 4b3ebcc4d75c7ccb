"""Accuracy with one patient in ten labelled: `concord-fast` with and without the rest."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import octfl
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from octfl.experiments.split.truth import read_truth

SEEDS = (4, 5)
_RUNS: dict[str, dict[str, Any]] = {
    "concord-fast, labelled scans alone": {"method": "concord-fast", "use_unlabelled": False},
    "concord-fast": {"method": "concord-fast"},
}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data, run in product(seeds, ("octdl", "kermany"), _RUNS):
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
