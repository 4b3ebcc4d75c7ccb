"""OCT-FedSIR and FedAvg with their defaults: five sites at α = 0.5, three of them with symmetric noise 0.6."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import octfl
from benchmarks.support.results import Case, Row, mean_percent, print_table

SEEDS = (4,)
_SHARES = ("recovery", "precision", "false_corrections", "accuracy", "macro_f1")


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed in seeds:
        for method in ("oct-fedsir", "fedavg"):
            yield {"data": "octdl", "seed": seed, "method": method}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    octfl.split_data(data / case["data"], out=scratch / "fed", seed=case["seed"])
    settings = {"seed": case["seed"], "evaluate_every": 20, "threads": 1}
    summary = octfl.simulate(scratch / "fed", out=scratch / "run", method=case["method"], engine="local", **settings)
    flagged = [name for name, site in summary["sites"].items() if site["flagged"]]
    return {"flagged": flagged, **summary["truth"], **summary["test"]}


def report(rows: list[Row]) -> None:
    lines = []
    for row in rows:
        flagged = set(row["flagged"])
        noisy = set(row["noisy_sites"])
        shares = [mean_percent([row], key) for key in _SHARES]
        lines.append([*row["case"].values(), f"{len(flagged & noisy)} of {len(noisy)}", len(flagged - noisy), *shares])
    print_table(["data", "seed", "method", "noisy sites flagged", "clean sites flagged", *_SHARES], lines)
