"""OCT-FedSIR beside FedAvg, with their defaults: 5 sites, alpha 0.5, three of them with 60% wrong labels."""

from typing import Any

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded

CASES = [
    {"method": method, "noise": noise, "seed": seed}
    for noise, seed in (("symmetric", 0), ("symmetric", 1), ("symmetric", 2), ("asymmetric", 0))
    for method in ("oct-fedsir", "fedavg")
]


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--engine", default="nvflare")
    arguments.add_argument("--only", nargs="*", type=int, help="the numbers of the cases to run, from 0")
    given = arguments.parse_args()

    def measure(method: str, noise: Any, seed: int) -> dict[str, Any]:
        federation, run = given.work / f"fed-{method}-{noise}-{seed}", given.work / f"run-{method}-{noise}-{seed}"
        if not federation.exists():
            octfl.split_data(given.data, out=federation, noise=noise, seed=seed)
        summary = octfl.simulate(
            federation, out=run, method=method, engine=given.engine, resume=run.exists(), seed=seed, evaluate_every=20
        )
        flagged = [name for name, site in summary["sites"].items() if site["flagged"]]
        return {"flagged": flagged, **summary["truth"], **summary["test"], "engine": given.engine}

    for number in range(len(CASES)) if given.only is None else given.only:
        measure_once("accuracy", CASES[number], measure)
    rows = [
        [
            *row["case"].values(),
            f"{len(set(row['flagged']) & set(row['noisy_sites']))} of {len(row['noisy_sites'])}",
            len(set(row["flagged"]) - set(row["noisy_sites"])),
            *(row[key] for key in ("recovery", "precision", "false_corrections", "accuracy", "macro_f1")),
        ]
        for row in sorted(recorded("accuracy"), key=lambda row: CASES.index(row["case"]))
    ]
    found = ["noisy sites flagged", "clean sites flagged", "recovery", "precision", "false corrections"]
    print_table(["method", "noise", "seed", *found, "accuracy", "macro-F1"], rows)


if __name__ == "__main__":
    main()
