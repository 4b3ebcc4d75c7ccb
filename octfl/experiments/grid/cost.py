"""Estimating the time that the rest of a grid will take on this machine."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np

from octfl.common.text import table
from octfl.data.cache.store import Rows
from octfl.experiments.grid.cells import Cell
from octfl.experiments.grid.folder import Outcomes
from octfl.experiments.grid.hardware import machine
from octfl.federation.settings import TrainingSettings
from octfl.models.frozen import FROZEN
from octfl.models.trunks import feature_count
from octfl.models.weights import build
from octfl.reporting.wording import duration
from octfl.training.device import Images, choose_compute
from octfl.training.features import Features
from octfl.training.loop import Recipe, fit
from octfl.training.losses import cross_entropy

_SECONDS_OF_TIMING = 1.0
_SCORING_COST = 1 / 3
"""The cost of scoring a scan relative to training on it, since a backward pass costs about two forward passes."""
_FROM_TIMING = "plain training steps"


@cache
def _seconds_per_scan(backbone: str, size: int, batch: int, device: str) -> float:
    """Time real training steps on random pixels, after a warm-up."""
    compute = choose_compute(device)
    rng = np.random.default_rng(0)
    scans = np.arange(batch)
    model = compute.place(build(backbone, 2, size=size))
    labels = compute.tensor(scans % 2)
    images: Images = Rows(rng.integers(0, 256, (batch, size, size), np.uint8), scans)
    if backbone.startswith(FROZEN):
        ones = np.ones(feature_count(backbone.removeprefix(FROZEN)), np.float32)
        images = Features([Rows(rng.random((batch, len(ones))), scans)], ones, ones, compute.device)
    recipe = Recipe(2, batch, 1e-5, 0, [])

    def timed_fit() -> float:
        began = time.perf_counter()
        fit(model, images, scans, lambda net, step: cross_entropy(net(step.images), labels), recipe, compute, rng)
        return time.perf_counter() - began

    timed_fit()
    times: list[float] = []
    while sum(times) < _SECONDS_OF_TIMING:
        times.append(timed_fit())
    return fmean(times) / (recipe.epochs * batch)


def _fedavg_seconds(cell: Cell, scans: int) -> float:
    """Estimate FedAvg's time with the cell's settings. A method that trains no network counts as one default pass."""
    if isinstance(cell.settings, TrainingSettings):
        settings = cell.settings
        training_passes = settings.local_epochs * (1 - cell.split.test_share)
        scoring_passes = cell.split.test_share * _SCORING_COST / settings.evaluate_every
        passes = settings.rounds * (training_passes + scoring_passes)
    else:
        settings = TrainingSettings.model_validate({"device": cell.settings.device})
        passes = 1
    speed = _seconds_per_scan(settings.backbone, settings.image_size, settings.batch_size, settings.device)
    return scans * passes * speed


def estimate(cells: Sequence[Cell], todo: Sequence[Cell], outcomes: Outcomes, scans: int | None) -> str:
    """Tabulate the cells that are left, with their time: from cells finished here, or else from a short timing."""
    count = f"{len(todo)} of {len(cells)} cells to run."
    if not todo:
        return count
    finished_seconds = defaultdict(list)
    for cell in cells:
        outcome = outcomes.get(cell.key)
        if outcome and outcome.status == "done" and outcome.hardware == machine(cell.settings.device):
            finished_seconds[cell.name].append(outcome.seconds)

    rows: list[Sequence[object]] = [("method", "cells to run", "time", "judged from")]
    total = 0.0
    for name in dict.fromkeys(cell.name for cell in todo):
        left = [cell for cell in todo if cell.name == name]
        if finished_seconds[name]:
            seconds = fmean(finished_seconds[name]) * len(left)
            rows.append((name, len(left), duration(seconds), "its finished cells"))
        elif scans:
            seconds = sum(_fedavg_seconds(cell, scans) for cell in left)
            rows.append((name, len(left), duration(seconds), _FROM_TIMING))
        else:
            seconds = np.nan
            rows.append((name, len(left), "-", "nothing: pass --data"))
        total += seconds

    lines = [table(rows), "", count]
    if total > 0:  # false if any time is unknown
        lines.append(f"That is about {duration(total)} on {machine(todo[0].settings.device)}.")
    if any(basis == _FROM_TIMING for *_, basis in rows):
        lines.append("Methods that do more than plain training take longer. Run a few cells, and ask again.")
    return "\n".join(lines)
