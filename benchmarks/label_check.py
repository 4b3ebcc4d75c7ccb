"""The label check on three data sets: a grid of splits and noise beside cleanlab, and harder situations."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import octfl
from benchmarks.support import cleanlab_peer, federations
from benchmarks.support.federations import CHANGES, DATA_SETS
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from benchmarks.support.verdicts import VERDICT_HEADER, verdict_counts
from octfl.experiments.split.truth import read_truth

SEEDS = (4, 5)
GRID = "grid"
SOURCES = "three sources"
SWEEP = "sweep"
CONFIDENCES = (0.7, 0.8, 0.9, 0.99)
"""Where each range of confidence begins."""

_GRID_NOISE = [("symmetric", 0), ("symmetric", 0.4), ("ring", 0.4), ("look-alike", 0.3)]
_SWEEP_NOISE = [
    *(("symmetric", rate) for rate in (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)),
    *(("asymmetric", rate) for rate in (0.4, 0.5, 0.6, 0.7, 0.8, 0.9)),
]
_TWO_KINDS = [("symmetric", 0.6), ("ring", 0.6)]
_HARD_CASES: dict[str, tuple[list[tuple[str, float]], dict[str, Any]]] = {
    "450 scans, 1 of 3 sites noisy": (_TWO_KINDS, {"sites": 3, "noisy": 1, "scans": 450}),
    "450 scans, 2 of 3 sites noisy": (_TWO_KINDS, {"sites": 3, "noisy": 2, "scans": 450}),
    "9 of 10 sites noisy": (_TWO_KINDS, {"sites": 10, "noisy": 9, "alpha": 2}),
    "90% noise": ([("symmetric", 0.9), ("ring", 0.9)], {}),
    "a patient's scans share a mistake": ([("patient", 0.3), ("patient", 0.6)], {}),
    "the hardest scans are wrong": ([("hardest", 0.3)], {}),
    "a clean site five times the others": ([("symmetric", 0.6)], {"sites": 9, "noisy": 2, "merge": 5, "alpha": 2}),
    **{f"a clean site with {change}": ([("symmetric", 0.6)], {"change": change, "alpha": 2}) for change in CHANGES},
}
"""Each scenario's kinds and rates of noise, and how its split differs from five sites with three noisy at α = 0.5."""


def _grid(seed: int) -> Iterator[Case]:
    for data, (sites, noisy), alpha in product(DATA_SETS, ((4, 2), (5, 3)), (5, 0.5)):
        layout = {"scenario": GRID, "data": data, "seed": seed, "sites": sites, "alpha": alpha}
        for noise, rate in _GRID_NOISE:
            yield layout | {"noisy": noisy, "noise": noise, "rate": rate}
        yield layout | {"noisy": sites, "noise": "symmetric", "rate": 0.1}


def _harder(seed: int) -> Iterator[Case]:
    for noisy_source in (None, *DATA_SETS):
        yield {"scenario": SOURCES, "seed": seed, "noisy": noisy_source, "rate": 0.4 if noisy_source else 0}
    usual = {"seed": seed, "sites": 5, "noisy": 3, "alpha": 0.5}
    for alpha, (noise, rate) in product((2, 0.5, 0.1), _SWEEP_NOISE):
        sweep = {"alpha": alpha, "noise": noise, "rate": rate, "test_share": 0.2}
        yield {"scenario": SWEEP, "data": "kermany", **usual, **sweep}
    for data, scenario in product(("octdl", "kermany"), _HARD_CASES):
        noises, options = _HARD_CASES[scenario]
        for noise, rate in noises:
            yield {"scenario": scenario, "data": data, **usual, **options, "noise": noise, "rate": rate}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    """The grid runs on every seed, and the harder situations only on the first."""
    for seed in seeds:
        yield from _grid(seed)
    yield from _harder(seeds[0])


def edits_by_confidence(federation: Path, run: Path) -> list[list[int]]:
    """For each range of confidence, count the edits and the right ones among them."""
    truth = read_truth(federation)
    counts = np.zeros((len(CONFIDENCES), 2), dtype=int)
    for state in (run / "sites").iterdir():
        for entry in octfl.audit_entries(state):
            if entry["action"] == "edit":
                right = entry["new"] == truth[state.name, entry["file"], entry["frame"]]
                band = np.searchsorted(CONFIDENCES, entry["scores"]["confidence"], "right") - 1
                counts[band] += (1, right)
    return counts.tolist()


def measure(case: Case, data: Path, scratch: Path) -> Row:
    options = {key: value for key, value in case.items() if key not in ("scenario", "data")}
    if case["scenario"] == SOURCES:
        federation = federations.three_sources(data, scratch, **options)
    else:
        federation = federations.split(data / case["data"], scratch, **options)
    summary = octfl.simulate(federation, out=scratch / "run", method="label-check", engine="local")
    row = {
        "sites": {name: site["verdict"] for name, site in summary["sites"].items()},
        "edits": sum(site["edits"] for site in summary["sites"].values()),
        **summary["truth"],
        "by_confidence": edits_by_confidence(federation, scratch / "run"),
    }
    if case["scenario"] in (GRID, SOURCES):
        row["cleanlab"] = cleanlab_peer.correct(federation)
    return row


def _edit_scores(runs: list[Row]) -> list[object]:
    return [sum(run["edits"] for run in runs), mean_percent(runs, "recovery"), mean_percent(runs, "precision")]


def _print_scores(rows: list[Row], *keys: str) -> None:
    """Print one line for each group of runs, beside cleanlab where that ran too."""
    lines = []
    for key, runs in grouped(rows, *keys).items():
        cleanlab = [run["cleanlab"] for run in runs if "cleanlab" in run]
        cleanlab_scores = _edit_scores(cleanlab) if cleanlab else [None] * 3
        lines.append([*key, len(runs), *verdict_counts(runs, "sites"), *_edit_scores(runs), *cleanlab_scores])
    scores = ["edits", "recovery", "precision"]
    print_table([*keys, "runs", *VERDICT_HEADER, *scores, *(f"cleanlab's {score}" for score in scores)], lines)


def report(rows: list[Row]) -> None:
    grid = [row for row in rows if row["case"]["scenario"] == GRID]
    _print_scores(grid, "data", "noise", "rate")
    lines = []
    for key, runs in grouped(grid, "data").items():
        counts = np.sum([run["by_confidence"] for run in runs], axis=0)
        lines.append([*key, *(f"{right / max(edits, 1):.1%} of {edits:,}" for edits, right in counts)])
    print_table(["right edits", *(f"confidence from {low}" for low in CONFIDENCES)], lines)
    _print_scores([row for row in rows if row["case"]["scenario"] == SOURCES], "scenario", "noisy")
    _print_scores([row for row in rows if row["case"]["scenario"] not in (GRID, SOURCES)], "data", "scenario")
