"""Timing the baseline and octfl on the same federation, as whole commands from a cold cache."""

import json
import re
from pathlib import Path

import torch

from benchmarks.baseline.script import IMAGE_SIZE, Network, class_names, site_names
from benchmarks.support.commands import run_module
from benchmarks.support.results import Row
from octfl.common.seeds import draw_seed, stream
from octfl.models.weights import build, initial_weights, load_weights
from octfl.storage.files import usable_cores

_MOST_WORKERS = 8


def _write_initial_weights(path: Path, backbone: str, classes: int) -> None:
    """Save octfl's initial weights in the baseline's layout, and check that both networks compute the same."""
    seed = draw_seed(stream(0, "weights"))
    ours = build(backbone, classes).eval()
    load_weights(ours, initial_weights(backbone, classes, "imagenet", seed, remedy="Connect to the internet."))
    baseline = Network(backbone, classes).eval()
    grey_stem, *rest = ours.state_dict().values()
    colour_stem = grey_stem.repeat(1, 3, 1, 1) / 3
    baseline.load_state_dict(dict(zip(baseline.state_dict(), [colour_stem, *rest], strict=True)))
    images = torch.rand(2, 1, IMAGE_SIZE, IMAGE_SIZE)
    torch.testing.assert_close(baseline(images.repeat(1, 3, 1, 1) * 2 - 1), ours(images), atol=1e-3, rtol=1e-3)
    torch.save(baseline.state_dict(), path)


def time_baseline(federation: Path, scratch: Path, engine: str, device: str, backbone: str, rounds: int) -> Row:
    """Run the plain script for the `local` engine, or stock NVFlare for `nvflare`."""
    weights = scratch / "initial.pt"
    _write_initial_weights(weights, backbone, len(class_names(federation)))
    if engine == "local":
        module = "benchmarks.baseline.script"
        cores = usable_cores()
    else:
        module = "benchmarks.baseline.job"
        cores = usable_cores() // len(site_names(federation))
    options = {"backbone": backbone, "weights": weights, "rounds": rounds, "workers": min(cores, _MOST_WORKERS)}
    command = [module, str(federation), *(f"--{key}={value}" for key, value in options.items())]
    used = run_module(command, scratch, scratch / "cache", device)
    output = (scratch / "output.log").read_text(errors="replace")
    accuracies = re.findall(r"^test accuracy (\S+)$", output, re.MULTILINE)
    return used | {"accuracy": float(accuracies[-1])}


def time_octfl(federation: Path, scratch: Path, engine: str, device: str, method: str, **settings: object) -> Row:
    """Run `octfl simulate`."""
    command = ["octfl", "simulate", str(federation), f"--method={method}", f"--engine={engine}", "--out=run"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    used = run_module(command, scratch, scratch / "cache", device)
    summary = json.loads((scratch / "run/summary.json").read_text())
    return used | {"accuracy": summary["test"]["accuracy"]}
