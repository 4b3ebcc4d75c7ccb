"""How often a model of `concord-fast` is unsure of a class that it never saw, and finds another scanner unfamiliar."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.models.frozen import RidgeHead
from octfl.models.saved import load_model
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder

LEFT_OUT = {"octdl": ["DME", "ERM", "RVO", "VID"], "kermany-train": ["DME"], "kermany": ["CNV", "DME", "DRUSEN"]}
OTHER_SCANNER = {"octdl": "kermany-train", "kermany-train": "octdl", "kermany": "octdl"}


def _shares(head: RidgeHead, folder: Path) -> dict[str, float]:
    """The shares of a folder's scans that are unsure and unfamiliar, from their cached features."""
    cache = Cache(user_cache())
    scans = take_inventory(folder, cache, labelled=False).scans
    embed = Embedder(folder, scans, cache, choose_compute("auto"))
    features = torch.from_numpy(embed(DINOV2, trunk_weights(DINOV2, "imagenet"), np.arange(len(scans)))).float()
    unsure = head(features).softmax(dim=1).amax(dim=1) < head.unsure_below
    return {"unsure": unsure.float().mean().item(), "unfamiliar": head.unfamiliar(features).float().mean().item()}


def measure(folder: Path, scratch: Path, data: str, left_out: str, seed: int) -> dict[str, Any]:
    """Fit a model without one class, with symmetric noise 0.4 at two sites of four."""
    known = shutil.copytree(folder / data, scratch / "data", ignore=shutil.ignore_patterns(left_out))
    octfl.split_data(known, out=scratch / "fed", sites=4, alpha=5, noisy_share=0.5, rate=0.4, seed=seed)
    test = (scratch / "fed/test").rename(scratch / "test")
    octfl.simulate(scratch / "fed", out=scratch / "run", method="concord-fast", engine="local")
    head = load_model(scratch / "run").network.head
    assert isinstance(head, RidgeHead)
    folders = {"new": folder / data / left_out, "known": test, "scanner": folder / OTHER_SCANNER[data]}
    return {name: _shares(head, path) for name, path in folders.items()}


def main() -> None:
    """Run what is not yet recorded, and print the table."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--seed", type=int, default=4)
    arguments.add_argument("--results", default="doubts", help="the name of the result file")
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)

    def in_scratch(**case: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            return measure(given.data, Path(scratch), **case)

    for data, name in ((data, name) for data, names in LEFT_OUT.items() for name in names):
        measure_once(given.results, {"data": data, "left_out": name, "seed": given.seed}, in_scratch)
    columns = (("new", "unsure"), ("known", "unsure"), ("known", "unfamiliar"), ("scanner", "unfamiliar"))
    print_table(
        ["data", "class left out", "unsure: that class", "the others", "unfamiliar: same scanner", "the other scanner"],
        [
            [f"`{row['case']['data']}`", row["case"]["left_out"], *(row[scans][doubt] for scans, doubt in columns)]
            for row in recorded(given.results)
        ],
    )


if __name__ == "__main__":
    main()
