"""The label check in harder situations than its grid: heavy noise, skewed or tiny sites, and damaged scans."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from benchmarks.label_check import SOURCES, measure, print_scores
from benchmarks.support.federations import CHANGES, DATA_SETS
from benchmarks.support.results import Case, Row

__all__ = ["SEEDS", "cases", "measure", "report"]

SEEDS = (4,)
SWEEP = "sweep"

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
    for seed in seeds:
        yield from _harder(seed)


def report(rows: list[Row]) -> None:
    print_scores([row for row in rows if row["case"]["scenario"] == SOURCES], "scenario", "noisy")
    print_scores([row for row in rows if row["case"]["scenario"] != SOURCES], "data", "scenario")
