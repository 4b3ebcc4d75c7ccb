"""The accuracy of `concord-fast` with right labels, and with symmetric noise 0.4 at two of four sites."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import octfl
from benchmarks.support.federations import DATA_SETS, four_sites
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table

SEEDS = (4, 5, 6)


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data, rate in product(seeds, DATA_SETS, (0, 0.4)):
        yield {"data": data, "seed": seed, "rate": rate}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    federation = four_sites(data / case["data"], scratch, case["seed"], case["rate"])
    return octfl.simulate(federation, out=scratch / "run", method="concord-fast", engine="local")["test"]


def report(rows: list[Row]) -> None:
    lines = [
        [*key, mean_percent(runs, "accuracy"), mean_percent(runs, "macro_f1")]
        for key, runs in grouped(rows, "data", "rate").items()
    ]
    print_table(["data", "noise", "accuracy", "macro-F1"], lines)
