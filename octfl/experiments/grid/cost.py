"""Estimating the time that the rest of a grid will take on this machine."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np

from octfl.common.text import table
from octfl.data.cache.store import Rows
from octfl.experiments.grid.file import Cell
from octfl.experiments.grid.folder import Outcomes
from octfl.experiments.grid.hardware import machine
from octfl.methods import find_method
from octfl.models.weights import build
from octfl.reporting.wording import duration
from octfl.training.device import choose_compute
from octfl.training.loop import Recipe, fit
from octfl.training.losses import cross_entropy

_SECONDS_OF_TIMING = 1.0
_SCORING_COST = 1 / 3  # of a training step, which adds a backward pass of about two forward ones


@cache
def _seconds_per_scan(backbone: str, size: int, batch: int, device: str) -> float:
    """Time real training steps on random pixels, after one that warms up."""
    compute, rng, scans = choose_compute(device), np.random.default_rng(0), np.arange(batch)
    model, labels = compute.place(build(backbone, 2, size=size)), compute.tensor(scans % 2)
    images, recipe = Rows(rng.integers(0, 256, (batch, size, size), np.uint8), scans), Recipe(2, batch, 1e-5, 0, [])
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _SECONDS_OF_TIMING:
        began = time.perf_counter()
        fit(model, images, scans, lambda net, step: cross_entropy(net(step.images), labels), recipe, compute, rng)
        times.append(time.perf_counter() - began)
    return fmean(times[1:]) / (recipe.epochs * batch)


def _plain_seconds(cell: Cell, scans: int) -> float:
    """Estimate FedAvg's time with the cell's settings. A method that does not train counts as one pass."""
    s, test = cell.settings, cell.split.test_share
    passes = s.rounds * (s.local_epochs * (1 - test) + test * _SCORING_COST / s.evaluate_every)
    speed = _seconds_per_scan(s.backbone, s.image_size, s.batch_size, s.device)
    return scans * speed * (passes if find_method(cell.method).trains else 1)


def estimate(cells: Sequence[Cell], todo: Sequence[Cell], outcomes: Outcomes, scans: int | None) -> str:
    """Tabulate the cells that are left, with their time: from cells finished here, or else from a short timing."""
    finished, left = defaultdict(list), defaultdict(list)
    for cell in cells:
        outcome = outcomes.get(cell.key)
        if outcome and outcome.status == "done" and outcome.hardware == machine(cell.settings.device):
            finished[cell.name].append(outcome.seconds)
    for cell in todo:
        left[cell.name].append(cell)
    rows: list[Sequence[object]] = [("method", "cells to run", "time", "judged from")]
    total = 0.0
    for name, group in left.items():
        if finished[name]:
            seconds, basis = fmean(finished[name]) * len(group), "its finished cells"
        elif scans:
            seconds, basis = sum(_plain_seconds(cell, scans) for cell in group), "plain training steps"
        else:
            seconds, basis = np.nan, "nothing: pass --data"
        rows.append((name, len(group), "-" if np.isnan(seconds) else duration(seconds), basis))
        total += seconds
    lines = [f"{len(todo)} of {len(cells)} cells to run."]
    if todo:
        lines = [table(rows), "", *lines]
    if total > 0:
        lines.append(f"That is about {duration(total)} on {machine(todo[0].settings.device)}.")
    if any(row[3] == "plain training steps" for row in rows):
        lines.append("Methods that do more than plain training take longer. Run a few cells, and ask again.")
    return "\n".join(lines)
