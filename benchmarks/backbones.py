"""`concord` with ResNet-50 and ViT-B as both trunk and backbone, on every fifth scan. It shows that they work."""

from typing import Any

from huggingface_hub import hf_hub_download

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded

NETWORKS = {
    "resnet50.a1_in1k": ("timm/resnet50.a1_in1k", 3e-4),
    "vit_base_patch16_224": ("google/vit-base-patch16-224", 2e-5),
}
"""Each one's repository on the Hugging Face Hub, and its learning rate."""
SEED = 4


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    given = parser(__doc__, data=True).parse_args()
    scans, federation = given.work / "fifth", given.work / "fed-fifth"

    def measure(network: str) -> dict[str, Any]:
        if not federation.exists():
            for path in sorted(given.data.glob("*/*"))[::5]:
                (link := scans / path.relative_to(given.data)).parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(path.absolute())
            octfl.split_data(scans, out=federation, sites=3, alpha=5, noisy_share=1 / 3, rate=0.4, seed=SEED)
        (repository, rate), name, run = NETWORKS[network], f"timm:{network}", given.work / f"run-{network}"
        file = hf_hub_download(repository, "model.safetensors")
        settings: dict[str, Any] = {"backbone": name, "weights": file, "check_backbone": name, "check_weights": file}
        settings |= {"rounds": 2, "learning_rate": rate, "seed": SEED, "threads": 1}
        summary = octfl.simulate(federation, out=run, method="concord", engine="local", resume=run.exists(), **settings)
        flagged = [site for site, found in summary["sites"].items() if found["flagged"]]
        return {"flagged": flagged, **summary["truth"], **summary["test"]}

    for network in NETWORKS:
        measure_once("backbones", {"network": network}, measure)
    rows = [
        [
            row["case"]["network"],
            "yes" if set(row["noisy_sites"]) <= set(row["flagged"]) else "no",
            len(set(row["flagged"]) - set(row["noisy_sites"])),
            *(row[key] for key in ("recovery", "precision", "accuracy")),
        ]
        for row in recorded("backbones")
    ]
    print_table(["network", "noisy site found", "clean sites flagged", "recovery", "precision", "accuracy"], rows)


if __name__ == "__main__":
    main()
