"""`concord` with and without its closed-form head: 4 sites, alpha 5, two of them with 40% wrong labels."""

import json
from typing import Any

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded

SPLIT: dict[str, Any] = {"sites": 4, "alpha": 5, "noisy_share": 0.5, "rate": 0.4, "test_share": 0.2}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "random head": {"closed_form_head": False, "rounds": 6},
    "fedavg's recipe": {
        "closed_form_head": False,
        "frozen_stages": 0,
        "image_size": 80,
        "rounds": 20,
        "learning_rate": 1e-3,
        "rate_decay": 1,
        "prior_weight": 0,
    },
}
SHOWN_ROUNDS = (1, 2, 4, 6)


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="*", default=["octdl", "kermany"], help="folders within the data folder")
    arguments.add_argument("--recipes", nargs="*", choices=RECIPES, default=list(RECIPES))
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4])
    given = arguments.parse_args()

    def measure(data: str, seed: int, recipe: str) -> dict[str, Any]:
        federation, run = given.work / f"fed-{data}-{seed}", given.work / f"run-{data}-{seed}-{recipe}"
        if not federation.exists():
            octfl.split_data(given.data / data, out=federation, seed=seed, **SPLIT)
        settings = {"seed": seed, "threads": 1, **RECIPES[recipe]}
        summary = octfl.simulate(federation, out=run, method="concord", engine="local", resume=run.exists(), **settings)
        rounds = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        return {**summary["test"], "by_round": [line["test"]["accuracy"] for line in rounds]}

    for data in given.sets:
        for seed in given.seeds:
            for recipe in given.recipes:
                measure_once("fine-tuning", {"data": data, "seed": seed, "recipe": recipe}, measure)
    rows = [
        [
            *row["case"].values(),
            *(row["by_round"][r - 1] for r in SHOWN_ROUNDS),
            len(row["by_round"]),
            row["accuracy"],
            row["macro_f1"],
        ]
        for row in sorted(recorded("fine-tuning"), key=lambda row: tuple(row["case"].values()))
    ]
    print_table(
        ["data", "seed", "recipe", *(f"round {r}" for r in SHOWN_ROUNDS), "rounds", "accuracy", "macro-F1"], rows
    )


if __name__ == "__main__":
    main()
