"""What the trunk's int8 layers do to `concord-fast`'s results. `overhead` times them."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from unittest.mock import patch

import octfl
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table

SEEDS = (6, 7, 8)
_SHARES = ("accuracy", "macro_f1", "recovery", "precision")


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for data, seed, arithmetic in product(("octdl", "kermany"), seeds, ("float32", "int8")):
        yield {"device": "cpu", "data": data, "seed": seed, "arithmetic": arithmetic}
    for seed, arithmetic in product(seeds, ("float32", "int8")):  # flat areas, as of padding, round worst
        yield {"device": "cpu", "data": "kermany-train", "seed": seed, "arithmetic": arithmetic, "own_looks": True}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """The CPU's bf16 is hidden, since octfl would prefer it to both. Test scans always go through float32."""
    federation = four_sites(
        data / case["data"], scratch, case["seed"], rate=0.4, own_looks=case.get("own_looks", False)
    )
    with (
        patch("torch.cpu.get_capabilities", return_value={}),
        patch("octfl.training.device.int8_works", return_value=case["arithmetic"] == "int8"),
    ):
        summary = octfl.simulate(
            federation, out=scratch / "run", method="concord-fast", engine="local", device="cpu", seed=case["seed"]
        )
    scores = summary["test"] | summary["truth"]
    return {share: scores[share] for share in _SHARES}


def report(rows: list[Row]) -> None:
    lines = [
        [*key, *(mean_percent(runs, share) for share in _SHARES)]
        for key, runs in grouped(rows, "data", "arithmetic").items()
    ]
    print_table(["data", "arithmetic", *_SHARES], lines)
