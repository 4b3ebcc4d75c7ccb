"""OCT-FedSIR beside FedAvg, with their defaults: 5 sites, alpha 0.5, three of them with 60% wrong labels."""

import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded

DATA_SETS = ("octdl", "kermany")
METHODS = ("oct-fedsir", "fedavg")
_SHARES = ("recovery", "precision", "false_corrections", "accuracy", "macro_f1")


def measure(folder: Path, scratch: Path, engine: Any, *, data: str, seed: int, method: str) -> dict[str, Any]:
    """Split one data set with symmetric noise, run one method, and score its edits and its last model."""
    federation = scratch / "fed"
    octfl.split_data(folder / data, out=federation, seed=seed)
    summary = octfl.simulate(
        federation, out=scratch / "run", method=method, engine=engine, seed=seed, evaluate_every=20, threads=1
    )
    flagged = [name for name, site in summary["sites"].items() if site["flagged"]]
    scores = {key: summary["test"][key] for key in ("accuracy", "macro_f1")}
    return {"flagged": flagged, **summary["truth"], **scores, "engine": engine}


def _print_results(results: list[dict[str, Any]]) -> None:
    def place(row: dict[str, Any]) -> tuple[int, int, int]:
        return DATA_SETS.index(row["case"]["data"]), row["case"]["seed"], METHODS.index(row["case"]["method"])

    rows = [
        [
            *row["case"].values(),
            f"{len(set(row['flagged']) & set(row['noisy_sites']))} of {len(row['noisy_sites'])}",
            len(set(row["flagged"]) - set(row["noisy_sites"])),
            *(row[key] for key in _SHARES),
        ]
        for row in sorted(results, key=place)
    ]
    found = ["noisy sites flagged", "clean sites flagged", "recovery", "precision", "false corrections"]
    print_table(["data", "seed", "method", *found, "accuracy", "macro-F1"], rows)


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--engine", default="local", choices=["local", "nvflare"])
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4, 5])
    arguments.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)

    def in_scratch(**case: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            return measure(given.data, Path(scratch), given.engine, **case)

    for method, seed, data in product(given.methods, given.seeds, DATA_SETS):
        measure_once("accuracy", {"data": data, "seed": seed, "method": method}, in_scratch)
    _print_results(recorded("accuracy"))


if __name__ == "__main__":
    main()
