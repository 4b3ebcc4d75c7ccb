"""A grid's results as pictures: for each split, the final accuracy and the learning curves."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from octfl.experiments.grid.cells import CEILING, NO_NOISE
from octfl.experiments.grid.folder import Outcomes
from octfl.experiments.grid.tables import Group, Groups, ranked, with_accuracy
from octfl.storage.files import write_atomic

_COLOURS = [colormaps["tab10"](i) for i in range(10)]
_DASHES = ("-", "-.", ":")
_CEILING_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1, "label": "ceiling"}
Panels = dict[str, dict[str, Group]]
"""Groups by the noise as text, which titles a panel, and by the method's name."""


def _panels(figure: Figure, panels: Panels, height: float, **sharing: bool) -> Iterator[tuple[Axes, dict[str, Group]]]:
    """Lay the figure out, and yield each panel's axes with its groups."""
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure.set_size_inches(max(4.4 * columns + 1, 7.5), height * rows + 0.7)
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for spare in axes[len(panels) :]:
        spare.remove()
    for ax, (noise, by_name) in zip(axes, panels.items(), strict=False):
        ax.set_title(noise, loc="left", fontsize=11)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelbottom=True, labelleft=True)
        ax.grid(color="0.92")
        ax.set_axisbelow(True)
        yield ax, by_name


def _draw_accuracy(figure: Figure, panels: Panels, ceiling: Group | None) -> None:
    most_methods = max(map(len, panels.values()))
    for ax, by_name in _panels(figure, panels, 1.2 + 0.25 * most_methods, sharex=True):
        order = ranked(by_name)
        for y, (_, group) in enumerate(order):
            mean = 100 * (group.mean("accuracy") or 0)
            deviation = 100 * (group.deviation("accuracy") or 0)
            ax.errorbar(mean, y, xerr=deviation, fmt="o", color=_COLOURS[0])
            ax.plot([100 * row["accuracy"] for row in group.rows], [y] * len(group.rows), "|", color="0.3")
        if ceiling:
            ax.axvline(100 * (ceiling.mean("accuracy") or 0), **_CEILING_LINE)
        ax.set_yticks(range(len(order)), [name for name, _ in order])
        ax.set_ylim(most_methods - 0.5, -0.5)
    figure.supxlabel("Test accuracy (%): mean ± deviation, and each seed. Dashed: the ceiling.", fontsize=10)


def _mean_curve(group: Group, outcomes: Outcomes) -> tuple[list[int], list[float]]:
    by_round = defaultdict(list)
    for cell in group.cells:
        for number, accuracy in outcomes[cell.key].curve:
            by_round[number].append(100 * accuracy)
    return list(by_round), [fmean(values) for values in by_round.values()]


def _draw_curves(figure: Figure, panels: Panels, ceiling: Group | None, outcomes: Outcomes) -> None:
    names = list(dict.fromkeys(name for by_name in panels.values() for name in by_name))
    legend = {}
    for ax, by_name in _panels(figure, panels, max(3.4, 0.22 * len(names)), sharey=True):
        for name, group in by_name.items():
            cycle, colour = divmod(names.index(name), len(_COLOURS))
            dashes = _DASHES[cycle % len(_DASHES)]
            legend[name] = ax.plot(*_mean_curve(group, outcomes), marker=".", color=_COLOURS[colour], ls=dashes)[0]
        if ceiling:
            legend["ceiling"] = ax.plot(*_mean_curve(ceiling, outcomes), **_CEILING_LINE)[0]
        ax.locator_params(axis="x", integer=True)
        ax.set(xlabel="round", ylabel="mean test accuracy (%)")
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False, fontsize=9)


def write_plots(folder: Path, groups: Groups, outcomes: Outcomes) -> None:
    """Write `accuracy_SPLIT.png` and `curves_SPLIT.png` for each split that has an accuracy."""
    for split, by_noise in groups.items():
        scored = {noise: with_accuracy(by_name) for noise, by_name in by_noise.items()}
        ceiling = scored.get(str(NO_NOISE), {}).get(CEILING)
        panels = {noise: by_name for noise, by_name in scored.items() if by_name}
        if len(panels) > 1 and ceiling and len(panels[str(NO_NOISE)]) == 1:
            del panels[str(NO_NOISE)]  # the ceiling is a line in every other panel
        if not panels:
            continue
        figures = {"accuracy": Figure(layout="constrained"), "curves": Figure(layout="constrained")}
        _draw_accuracy(figures["accuracy"], panels, ceiling)
        _draw_curves(figures["curves"], panels, ceiling, outcomes)
        for name, figure in figures.items():
            figure.suptitle(str(split), fontsize=11)
            picture = io.BytesIO()
            figure.savefig(picture, format="png", dpi=110)
            write_atomic(folder / f"{name}_{split.name}.png", picture.getvalue())
