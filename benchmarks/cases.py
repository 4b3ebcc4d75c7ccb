"""`concord-fast` on cases of about 30 slices, assembled from single scans. Every share counts cases."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import octfl
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from benchmarks.support.verdicts import VERDICT_HEADER, verdict_counts

SEEDS = (4,)


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data, rate in product(seeds, ("octdl", "kermany"), (0, 0.3)):
        yield {"seed": seed, "data": data, "rate": rate}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    federation = four_sites(data / case["data"], scratch, case["seed"], case["rate"], cases=30)
    summary = octfl.simulate(federation, out=scratch / "run", method="concord-fast", engine="local")
    tested = len((federation / "test/labels.csv").read_text().splitlines()) - 1
    return {
        "verdicts": {name: site["verdict"] for name, site in summary["sites"].items()},
        "slices_edited": sum(site["edits"] for site in summary["sites"].values()),
        **summary["truth"],
        "tested": tested,
        "right": round(summary["test"]["accuracy"] * tested),
    }


def report(rows: list[Row]) -> None:
    lines = []
    for key, runs in grouped(rows, "data", "rate").items():
        edited = sum(run["slices_edited"] for run in runs)
        shares = [mean_percent(runs, "recovery"), mean_percent(runs, "precision")]
        accuracies = ", ".join(f"{run['right'] / run['tested']:.1%}" for run in runs)
        lines.append([*key, *verdict_counts(runs, "verdicts"), edited, *shares, accuracies])
    print_table(["data", "noise", *VERDICT_HEADER, "slices edited", "recovery", "precision", "accuracy by seed"], lines)
