"""Whether a method that judges sites accuses or edits any, at its defaults, when every label is right."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import octfl
from benchmarks.support.results import Case, Row, print_table

SEEDS = (4,)
_METHODS = ("oct-fedsir", "fedsir", "spectral-pruning", "fedcorr", "fednoro", "fedelc", "fedned")


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, method in product(seeds, _METHODS):
        yield {"data": "octdl", "seed": seed, "method": method}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """The verdicts come before training, so the quick frozen backbone gives those of any other."""
    octfl.split_data(data / case["data"], out=scratch / "fed", noisy_share=0, seed=case["seed"])
    summary = octfl.simulate(
        scratch / "fed",
        out=scratch / "run",
        method=case["method"],
        engine="local",
        scores_only=True,
        backbone="frozen:dinov2-small",
        seed=case["seed"],
        threads=1,
    )
    sites = summary["sites"].values()
    return {"accused": sum(site["flagged"] for site in sites), "edits": sum(site["edits"] for site in sites)}


def report(rows: list[Row]) -> None:
    lines = [[*row["case"].values(), row["accused"], row["edits"]] for row in rows]
    print_table(["data", "seed", "method", "sites accused", "labels changed"], lines)
