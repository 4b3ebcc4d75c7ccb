"""The label check on three data sets: a grid of splits and noise beside cleanlab."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np

import octfl
from benchmarks.support import cleanlab_peer, federations
from benchmarks.support.federations import DATA_SETS
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from benchmarks.support.verdicts import VERDICT_HEADER, verdict_counts
from octfl.experiments.split.truth import read_truth

SEEDS = (4,)
GRID = "grid"
SOURCES = "three sources"
CONFIDENCES = (0.7, 0.8, 0.9, 0.99)
"""Where each range of confidence begins."""

_GRID_NOISE = [("symmetric", 0), ("symmetric", 0.4), ("ring", 0.4), ("look-alike", 0.3)]


def _grid(seed: int) -> Iterator[Case]:
    for data, (sites, noisy), alpha in product(DATA_SETS, ((4, 2), (5, 3)), (5, 0.5)):
        layout = {"scenario": GRID, "data": data, "seed": seed, "sites": sites, "alpha": alpha}
        for noise, rate in _GRID_NOISE:
            yield layout | {"noisy": noisy, "noise": noise, "rate": rate}
        yield layout | {"noisy": sites, "noise": "symmetric", "rate": 0.1}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed in seeds:
        yield from _grid(seed)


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


def print_scores(rows: list[Row], *keys: str) -> None:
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
    print_scores(grid, "data", "noise", "rate")
    lines = []
    for key, runs in grouped(grid, "data").items():
        counts = np.sum([run["by_confidence"] for run in runs], axis=0)
        lines.append([*key, *(f"{right / max(edits, 1):.1%} of {edits:,}" for edits, right in counts)])
    print_table(["right edits", *(f"confidence from {low}" for low in CONFIDENCES)], lines)
