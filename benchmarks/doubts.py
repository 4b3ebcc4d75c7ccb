"""How often a model of `concord-fast` is unsure of a class that it never saw, and finds another scanner unfamiliar."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import octfl
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, print_table

SEEDS = (4,)
LEFT_OUT = {"octdl": ["DME", "ERM", "RVO", "VID"], "kermany-train": ["DME"], "kermany": ["CNV", "DME", "DRUSEN"]}
OTHER_SCANNER = {"octdl": "kermany-train", "kermany-train": "octdl", "kermany": "octdl"}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data in product(seeds, LEFT_OUT):
        for name in LEFT_OUT[data]:
            yield {"data": data, "left_out": name, "seed": seed}


def _flagged_shares(run: Path, folder: Path) -> dict[str, float]:
    details = [row.details for row in octfl.predict(run, folder, details=True).rows if row.details]
    return {
        "unsure": sum(scan.unsure for scan in details) / len(details),
        "unfamiliar": sum(scan.unfamiliar for scan in details) / len(details),
    }


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """Fit a model without one class, with symmetric noise 0.4 at two of four sites."""
    source = data / case["data"]
    known = shutil.copytree(source, scratch / "data", ignore=shutil.ignore_patterns(case["left_out"]))
    federation = four_sites(known, scratch, case["seed"], 0.4)
    run = scratch / "run"
    octfl.simulate(federation, out=run, method="concord-fast", engine="local")
    return {
        "new": _flagged_shares(run, source / case["left_out"]),
        "known": _flagged_shares(run, federation / "test"),
        "scanner": _flagged_shares(run, data / OTHER_SCANNER[case["data"]]),
    }


def report(rows: list[Row]) -> None:
    columns = {
        "unsure: that class": ("new", "unsure"),
        "unsure: the others": ("known", "unsure"),
        "unfamiliar: same scanner": ("known", "unfamiliar"),
        "unfamiliar: other scanner": ("scanner", "unfamiliar"),
    }
    lines = [[*row["case"].values(), *(f"{row[scans][flag]:.1%}" for scans, flag in columns.values())] for row in rows]
    print_table(["data", "class left out", "seed", *columns], lines)
