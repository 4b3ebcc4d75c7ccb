"""The accuracy of private runs of `concord-fast` at four sites, and the spread of the noise in their sums."""

import shutil
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded
from benchmarks.federations import DATA_SETS
from octfl.federation.privacy.accounting import DELTA, sigma_for
from octfl.methods.concord.fast.private_fit import SHARES, STEPS

COLUMNS = {
    "not private": (None, True),
    "ε = 8": (8, True),
    "ε = 3": (3, True),
    "ε = 1": (1, True),
    "ε = 8, unmasked": (8, False),
}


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


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4, 5, 6])
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)

    def measure(data: str, seed: int, epsilon: float | None, masked: bool) -> dict[str, Any]:
        if not (fed := given.work / f"{data}-{seed}").exists():
            octfl.split_data(given.data / data, out=fed, sites=4, alpha=5, noisy_share=0, seed=seed)
        classes = sorted(path.name for path in (given.data / data).iterdir() if path.is_dir())
        settings: dict[str, Any] = {"classes": classes, "epsilon": epsilon, "secure_aggregation": masked, "threads": 1}
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            run, found = Path(scratch, "run"), {}
            summary = octfl.simulate(fed, out=run, method="concord-fast", engine="local", **settings)
            if epsilon:
                actions = Counter(e["action"] for site in (run / "sites").iterdir() for e in octfl.audit_entries(site))
                found = {"noise": measured_noise(run, epsilon), "proposed": actions["propose"] / actions["import"]}
        return summary["test"] | summary["privacy"] | found

    for seed, data in product(given.seeds, DATA_SETS):
        for epsilon, masked in COLUMNS.values():
            measure_once("private", {"data": data, "seed": seed, "epsilon": epsilon, "masked": masked}, measure)
        shutil.rmtree(given.work / f"{data}-{seed}", ignore_errors=True)

    def values(data: str, column: str, key: str) -> list[float]:
        rows = (
            row for row in recorded("private") if (row["case"]["epsilon"], row["case"]["masked"]) == COLUMNS[column]
        )
        return [row[key] for row in rows if row["case"]["data"] == data and key in row]

    def spread(found: list[float]) -> str | None:
        return f"{100 * mean(found):.1f} ({100 * min(found):.1f}–{100 * max(found):.1f})" if found else None

    print_table(
        ["data", "%", *COLUMNS],
        [
            [f"`{data}`", key, *(spread(values(data, column, key)) for column in COLUMNS)]
            for key, data in product(("accuracy", "macro_f1", "proposed", "noise"), DATA_SETS)
        ],
    )


if __name__ == "__main__":
    main()
