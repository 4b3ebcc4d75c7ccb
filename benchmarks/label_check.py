"""The label check on three data sets: a grid of splits and noise, and the situations that should be hard for it."""

import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import octfl
from benchmarks import cleanlab_peer, federations
from benchmarks.common import measure_once, parser, recorded
from benchmarks.federations import CHANGES, DATA_SETS
from benchmarks.label_check_tables import CONFIDENCES, GRID, SOURCES, SWEEP, print_tables
from octfl.audit.identity import read_index
from octfl.experiments.split.truth import read_truth

Noise = list[tuple[str, float]]
_GRID_NOISE = [("symmetric", 0), ("symmetric", 0.4), ("ring", 0.4), ("look-alike", 0.3)]
_SWEEP_NOISE = [("symmetric", r / 10) for r in (0, *range(3, 10))] + [("asymmetric", r / 10) for r in range(4, 10)]
_TWO_KINDS = [("symmetric", 0.6), ("ring", 0.6)]
_HARD_CASES: dict[str, tuple[Noise, dict[str, Any]]] = {
    "450 scans, 1 of 3 sites noisy": (_TWO_KINDS, {"sites": 3, "noisy": 1, "scans": 450}),
    "450 scans, 2 of 3 sites noisy": (_TWO_KINDS, {"sites": 3, "noisy": 2, "scans": 450}),
    "9 of 10 sites noisy": (_TWO_KINDS, {"sites": 10, "noisy": 9, "alpha": 2}),
    "90% noise": ([("symmetric", 0.9), ("ring", 0.9)], {}),
    "a patient's scans share a mistake": ([("patient", 0.3), ("patient", 0.6)], {}),
    "the hardest scans are wrong": ([("hardest", 0.3)], {}),
    "a clean site five times the others": ([("symmetric", 0.6)], {"sites": 9, "noisy": 2, "merge": 5, "alpha": 2}),
    **{f"a clean site with {change}": ([("symmetric", 0.6)], {"change": change, "alpha": 2}) for change in CHANGES},
}


def cases(seed: int) -> Iterator[dict[str, Any]]:
    """Every run for one seed, hardest data first."""
    for data, (sites, noisy), alpha in product(DATA_SETS, ((4, 2), (5, 3)), (5, 0.5)):
        layout = {"scenario": GRID, "data": data, "seed": seed, "sites": sites, "alpha": alpha}
        yield from (layout | {"noisy": noisy, "noise": noise, "rate": rate} for noise, rate in _GRID_NOISE)
        yield layout | {"noisy": sites, "noise": "symmetric", "rate": 0.1}
    for noisy_source in (None, *DATA_SETS):
        yield {"scenario": SOURCES, "seed": seed, "noisy": noisy_source, "rate": 0.4 if noisy_source else 0}
    usual = {"seed": seed, "sites": 5, "noisy": 3, "alpha": 0.5}
    for alpha, (noise, rate) in product((2, 0.5, 0.1), _SWEEP_NOISE):
        sweep = {"alpha": alpha, "noise": noise, "rate": rate, "test_share": 0.2}
        yield {"scenario": SWEEP, "data": "kermany", **usual, **sweep}
    for data, (scenario, (noises, options)) in product(("octdl", "kermany"), _HARD_CASES.items()):
        yield from ({"scenario": scenario, "data": data, **usual, **options, "noise": n, "rate": r} for n, r in noises)


def _reliability(federation: Path, run: Path, sites: list[str]) -> list[list[int]]:
    """For each range of confidence, the number of edits and the number that were right."""
    truth, counts = read_truth(federation), np.zeros((len(CONFIDENCES), 2), dtype=int)
    for site in sites:
        index = read_index(run / "sites" / site)
        for entry in octfl.audit_entries(run / "sites" / site):
            if entry["action"] == "edit":
                file, frame, *_ = index[entry["scan"]]
                right = entry["new"] == truth[site, file, frame]
                counts[np.searchsorted(CONFIDENCES, entry["scores"]["confidence"], "right") - 1] += 1, right
    return counts.tolist()


def measure(folder: Path, scratch: Path, scenario: str, **case: Any) -> dict[str, Any]:
    """Build a case's federation, check it, and score the check."""
    if scenario == SOURCES:
        federation = federations.three_sources(folder, scratch, **case)
    else:
        federation = federations.split(folder / case.pop("data"), scratch, **case)
    summary = octfl.simulate(federation, out=scratch / "run", method="label-check", engine="local")
    return {
        "sites": {name: site["verdict"] for name, site in summary["sites"].items()},
        "edits": sum(site["edits"] for site in summary["sites"].values()),
        **summary["truth"],
        "by_confidence": _reliability(federation, scratch / "run", list(summary["sites"])),
        **({"cleanlab": cleanlab_peer.correct(federation)} if scenario in (GRID, SOURCES) else {}),
    }


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4])
    arguments.add_argument("--only", default="", help="run the scenarios whose name holds this text")
    arguments.add_argument("--results", default="label-check", help="the name of the result file")
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)

    def in_scratch(**case: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            return measure(given.data, Path(scratch), **case)

    for case in (case for seed in given.seeds for case in cases(seed) if given.only in case["scenario"]):
        try:
            measure_once(given.results, case, in_scratch)
        except octfl.InputError as error:  # a rare class can make a split impossible
            print(f"Not run: {case}. {error}")
    print_tables(recorded(given.results))


if __name__ == "__main__":
    main()
