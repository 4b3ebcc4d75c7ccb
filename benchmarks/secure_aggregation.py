"""The processor time that masks add to a round of `fedavg`, and their effect on `concord-fast`'s results."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import octfl
from benchmarks.support.federations import DATA_SETS, four_sites
from benchmarks.support.phantoms import phantom_federation
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from octfl.data.cache.store import user_cache
from octfl.federation.client.inventory import listing_classes
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig
from octfl.federation.layout import sharing_one_machine, site_folders
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.federation.server.checkpoint import Checkpoint
from octfl.methods import find_method
from octfl.methods.configuration import configure
from octfl.runs.runner import finish_run

SEEDS = (4, 5)
_MODES = ("plain", "masked")


class _TimedLink:
    """A link that runs the sites one after another, and notes the processor time at which each round began."""

    def __init__(self, federation: Path, states: Path) -> None:
        configs = sharing_one_machine(site_folders(federation), states, user_cache(), 1)
        self._sites = {name: SiteRuntime(name, listing_classes(configs[name]), find_method) for name in configs}
        self.began: dict[int, float] = {}

    def sites(self) -> list[str]:
        return list(self._sites)

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        now = time.process_time()
        request = decode(next(iter(messages.values())), Request)
        self.began.setdefault(request.round, now)
        return {site: self._sites[site].handle(message) for site, message in messages.items()}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for sites in (5, 30):
        yield {"part": "cost", "data": "kermany", "sites": sites}
    for seed, data, alpha in product(seeds, DATA_SETS, (5, 0.5)):
        yield {"part": "accuracy", "data": data, "seed": seed, "alpha": alpha}


def _round_seconds(federation: Path, run: Path, rounds: int, **changes: Any) -> float:
    """The median processor time of a round after the first, at all sites and the coordinator together."""
    link = _TimedLink(federation, run / "sites")
    plain = {"image_size": 80, "frozen_stages": 0, "closed_form_head": False, "rate_decay": 1}
    method, settings = configure("fedavg", None, {"threads": 1, "device": "cpu", "rounds": rounds} | plain | changes)
    Checkpoint.begin(run, "run", method, settings)
    finish_run(run, method, settings, link, CoordinatorConfig(runs=run.parent), "local")
    return median(link.began[number + 1] - link.began[number] for number in range(2, rounds + 1))


def _cost(scans: Path, scratch: Path, sites: int) -> Row:
    """Time a plain round on real scans, and the masks on rounds with hardly any training.

    The masks' time depends only on the model and the number of sites, and a real round varies by more than it.
    """
    octfl.split_data(scans, out=scratch / "fed", sites=sites, alpha=1000, noisy_share=0, test_share=0)
    real = _round_seconds(scratch / "fed", scratch / "real", 3, secure_aggregation=False)
    tiny = phantom_federation(scratch, 16 * sites, sites)
    plain = _round_seconds(tiny, scratch / "plain", 8, image_size=32, secure_aggregation=False)
    masked = _round_seconds(tiny, scratch / "masked", 8, image_size=32, secure_aggregation=True)
    return {"round": real, "added": masked - plain}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    if case["part"] == "cost":
        return _cost(data / case["data"], scratch, case["sites"])
    federation = four_sites(data / case["data"], scratch, case["seed"], 0.4, alpha=case["alpha"])
    row = {}
    for mode in _MODES:
        settings: dict[str, Any] = {"threads": 1, "secure_aggregation": mode == "masked"}
        summary = octfl.simulate(federation, out=scratch / mode, method="concord-fast", engine="local", **settings)
        row[mode] = summary["test"] | summary["truth"]
    return row


def report(rows: list[Row]) -> None:
    costs = [row for row in rows if row["case"]["part"] == "cost"]
    lines = [[row["case"]["sites"], f"{row['round']:.1f} s", f"{row['added']:.2f} s"] for row in costs]
    print_table(["sites", "plain round", "masks add"], lines)

    shares = ("recovery", "precision", "accuracy", "macro_f1")
    comparisons = [row for row in rows if row["case"]["part"] == "accuracy"]
    lines = []
    for key, group in grouped(comparisons, "data").items():
        for mode in _MODES:
            runs = [row[mode] for row in group]
            lines.append([*key, mode, *(mean_percent(runs, share) for share in shares)])
    print_table(["data", "sums", *shares], lines)
