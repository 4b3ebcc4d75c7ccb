"""The accuracy of `concord-fast` with right labels, and with symmetric noise 0.4 at two sites of four."""

import tempfile
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded
from benchmarks.federations import DATA_SETS

RATES = (0, 0.4)


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4, 5, 6])
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)

    def measure(data: str, seed: int, rate: float) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            fed, run = Path(scratch, "fed"), Path(scratch, "run")
            octfl.split_data(given.data / data, out=fed, sites=4, alpha=5, noisy_share=0.5, rate=rate, seed=seed)
            return octfl.simulate(fed, out=run, method="concord-fast", engine="local")["test"]

    for seed, data, rate in product(given.seeds, DATA_SETS, RATES):
        measure_once("concord-fast", {"data": data, "seed": seed, "rate": rate}, measure)

    def average(data: str, rate: float, key: str) -> float:
        return mean(r[key] for r in recorded("concord-fast") if (r["case"]["data"], r["case"]["rate"]) == (data, rate))

    print_table(
        ["data", "accuracy: right labels", "wrong labels", "macro-F1: right labels", "wrong labels"],
        [[f"`{d}`", *(average(d, rate, key) for key in ("accuracy", "macro_f1") for rate in RATES)] for d in DATA_SETS],
    )


if __name__ == "__main__":
    main()
