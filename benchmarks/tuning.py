"""What each tuning step is worth: scans a second through the training step, at 128 pixels and batch 32."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.common import RESULTS, measure_once, parser, print_table, recorded
from benchmarks.usual_script import BATCH_SIZE, IMAGE_SIZE, Network
from octfl.data.cache.store import Rows
from octfl.experiments.grid.hardware import machine
from octfl.models.weights import build
from octfl.training.device import Compute, choose_compute
from octfl.training.loop import Batch, Recipe, fit

STEPS = ["plain PyTorch", "three channels", "octfl", "one frozen stage", "two frozen stages", "torch.compile"]
_PASSES = 3


def _plain(backbone: str, images: Rows, labels: np.ndarray, compute: Compute) -> Callable[[], object]:
    model = Network(backbone, 4).to(compute.device)
    optimiser = torch.optim.Adam(model.parameters())

    def one_pass() -> None:
        for scans in np.arange(len(labels)).reshape(-1, BATCH_SIZE):
            loss = functional.cross_entropy(
                model(compute.images(images[scans]).repeat(1, 3, 1, 1)), compute.tensor(labels[scans])
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            loss.item()

    return one_pass


def _tuned(step: str, backbone: str, images: Rows, labels: np.ndarray, compute: Compute) -> Callable[[], object]:
    wide = step == "three channels"
    model = compute.place(Network(backbone, 4) if wide else build(backbone, 4))
    forward = torch.compile(model) if step == "torch.compile" else model
    frozen = {"one frozen stage": 1, "two frozen stages": 2}.get(step, 0)

    def loss(_: torch.nn.Module, batch: Batch) -> torch.Tensor:
        rows = (
            batch.images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last) if wide else batch.images
        )
        return functional.cross_entropy(forward(rows), batch.take(labels))

    recipe = Recipe(1, BATCH_SIZE, 1e-3, 0, (), frozen_stages=frozen)
    return partial(
        fit, model, compute.hold(images), np.arange(len(labels)), loss, recipe, compute, np.random.default_rng(0)
    )


def measure(step: str, backbone: str, device: str, **_: object) -> dict[str, Any]:
    """The best of three passes over random pixels, and how much longer than that the pass before them took."""
    compute, count = choose_compute(device), BATCH_SIZE * (40 if device == "cuda" else 8)
    pixels = np.random.default_rng(0).integers(0, 256, (count, IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8)
    arguments = backbone, Rows(pixels, np.arange(count)), np.arange(count) % 4, compute
    one_pass, seconds = _plain(*arguments) if step == STEPS[0] else _tuned(step, *arguments), []
    for _pass in range(1 + _PASSES):
        began = time.monotonic()
        one_pass()
        seconds.append(time.monotonic() - began)
    return {"scans_per_second": round(count / min(seconds[1:])), "warm_up": round(seconds[0] - min(seconds[1:]), 1)}


def main() -> None:
    """Measure what is not yet recorded, and print the table."""
    options = parser(__doc__, data=False, work=False)
    options.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_argument("--results", type=Path, default=RESULTS, help="the folder of tuning.jsonl")
    given = options.parse_args()
    results, where = str(given.results.absolute() / "tuning"), machine(given.device)
    for step in STEPS:
        for backbone in ("resnet18-lite", "squeezenet1_1"):
            measure_once(results, {"step": step, "backbone": backbone, "device": given.device, "on": where}, measure)
    rows: dict[tuple[str, str], list[object]] = {}
    for row in recorded(results):
        compiling = f" after {row['warm_up']:.0f} s" * (row["case"]["step"] == "torch.compile")
        rows.setdefault((row["case"]["on"], row["case"]["backbone"]), []).append(
            f"{row['scans_per_second']}{compiling}"
        )
    print_table(["machine", "network", *STEPS], [[*key, *found] for key, found in rows.items()])


if __name__ == "__main__":
    main()
