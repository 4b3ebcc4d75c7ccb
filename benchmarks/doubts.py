"""How often a model of `concord-fast` is unsure of a class that it never saw, and finds another scanner unfamiliar."""

import shutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import torch

import octfl
from benchmarks.support.features import features_of, scans_of
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, print_table
from octfl.models.heads import Head
from octfl.models.saved import load_model

SEEDS = (4,)
LEFT_OUT = {"octdl": ["DME", "ERM", "RVO", "VID"], "kermany-train": ["DME"], "kermany": ["CNV", "DME", "DRUSEN"]}
OTHER_SCANNER = {"octdl": "kermany-train", "kermany-train": "octdl", "kermany": "octdl"}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data in product(seeds, LEFT_OUT):
        for name in LEFT_OUT[data]:
            yield {"data": data, "left_out": name, "seed": seed}


def _flagged_shares(head: Head, folder: Path) -> dict[str, float]:
    """The shares of a folder's scans that `predict --details` would flag, from their cached features."""
    features = torch.from_numpy(features_of(folder, scans_of(folder))).float()
    unsure = head(features).softmax(dim=1).amax(dim=1) < head.unsure_threshold()
    return {"unsure": unsure.float().mean().item(), "unfamiliar": head.unfamiliar(features).float().mean().item()}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """Fit a model without one class, with symmetric noise 0.4 at two of four sites."""
    source = data / case["data"]
    known = shutil.copytree(source, scratch / "data", ignore=shutil.ignore_patterns(case["left_out"]))
    federation = four_sites(known, scratch, case["seed"], 0.4)
    run = scratch / "run"
    octfl.simulate(federation, out=run, method="concord-fast", engine="local")
    head = load_model(run).network.head
    return {
        "new": _flagged_shares(head, source / case["left_out"]),
        "known": _flagged_shares(head, federation / "test"),
        "scanner": _flagged_shares(head, data / OTHER_SCANNER[case["data"]]),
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
