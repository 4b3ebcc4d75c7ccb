"""The accuracy of private runs of `concord-fast` at four sites, and the spread of the noise in their sums."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import octfl
from benchmarks.support.federations import DATA_SETS, class_folders, four_sites
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from octfl.federation.privacy.accounting import DELTA, sigma_for
from octfl.methods.concord.private.descent import SHARES, STEPS

SEEDS = (4, 5, 6)
_EPSILON_AND_MASKS = ((None, True), (8, True), (3, True), (1, True), (8, False))


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data, (epsilon, masked) in product(seeds, DATA_SETS, _EPSILON_AND_MASKS):
        yield {"data": data, "seed": seed, "epsilon": epsilon, "masked": masked}


def measured_noise(run: Path, epsilon: float) -> float:
    """The standard deviation of the noise in a simulation's summed gradients, over what the accountant assumed.

    An exact gradient adds up to zero over the classes, so whatever the replies add up to there is noise.
    """
    noise = []
    for number in range(STEPS):
        stored = run.glob(f"sites/*/runs/*/private/sum_gradients-{number}.safetensors")
        total = np.sum([load_file(path)["0"] for path in stored], axis=0)
        noise.append(total.sum(axis=0) / len(total) ** 0.5)
    return float(np.std(noise) / (sigma_for(epsilon, DELTA) / SHARES["gradient"] ** 0.5))


def measure(case: Case, data: Path, scratch: Path) -> Row:
    source = data / case["data"]
    federation = four_sites(source, scratch, case["seed"], rate=0, noisy_share=0)
    run = scratch / "run"
    settings = {"classes": class_folders(source), "epsilon": case["epsilon"], "secure_aggregation": case["masked"]}
    summary = octfl.simulate(federation, out=run, method="concord-fast", engine="local", threads=1, **settings)
    row = summary["test"] | summary["privacy"]
    if case["epsilon"]:
        entries = (entry for state in (run / "sites").iterdir() for entry in octfl.audit_entries(state))
        actions = Counter(entry["action"] for entry in entries)
        row["proposed"] = actions["propose"] / actions["import"]
        row["noise"] = measured_noise(run, case["epsilon"])
    return row


def report(rows: list[Row]) -> None:
    lines = [
        [*key, *(mean_percent(runs, share) for share in ("accuracy", "macro_f1", "proposed", "noise"))]
        for key, runs in grouped(rows, "data", "epsilon", "masked").items()
    ]
    print_table(["data", "ε", "masked", "accuracy", "macro-F1", "right labels questioned", "noise / assumed"], lines)
