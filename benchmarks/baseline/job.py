"""Stock NVFlare: its FedAvg recipe on its simulator, with default settings and a process for each site."""

import sys
from pathlib import Path

import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

from benchmarks.baseline.script import accuracy, class_names, loader, new_network, parser, site_names


def main() -> None:
    """Run the job in the working folder, and print the last model's test accuracy. The sites scored the others."""
    arguments = parser(__doc__).parse_args()
    sites = site_names(arguments.federation)
    classes = class_names(arguments.federation)
    recipe = FedAvgRecipe(
        name="baseline",
        model={
            "class_path": "benchmarks.baseline.script.Network",
            "args": {"backbone": arguments.backbone, "classes": len(classes)},
        },
        initial_ckpt=str(arguments.weights.absolute()),
        min_clients=len(sites),
        num_rounds=arguments.rounds,
        train_script=str(Path(__file__).with_name("client.py")),
        train_args=" ".join(sys.argv[1:]),
    )
    recipe.execute(SimEnv(clients=sites, workspace_root=str(Path.cwd())))
    saved = torch.load("baseline/server/simulate_job/app_server/FL_global_model.pt")
    aggregated = saved["meta_props"]
    if (aggregated["current_round"] + 1, aggregated["nr_aggregated"]) != (arguments.rounds, len(sites)):
        sys.exit(f"The job ended early: {aggregated}")
    model = new_network(arguments)
    model.load_state_dict(saved["model"])
    print("test accuracy", accuracy(model, loader(arguments, "test")), flush=True)


if __name__ == "__main__":
    main()
