"""The manual's table and plot of the grid `frozen-trunk`, from its results: `python -m benchmarks.frozen_grid`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.support.results import Row, mean_percent, print_table
from octfl.experiments.grid.file import read_grid
from octfl.experiments.grid.folder import GridFolder

_RESULTS = Path(__file__).parent / "results/frozen-trunk"
_PLOT = Path(__file__).parents[1] / "docs/images/frozen-grid.png"
_DATA_SETS = ("kermany", "octdl")
_MEASURES = ("accuracy", "macro_f1", "identification", "recovery", "precision")
_ALPHAS = (2, 0.5, 0.1)
_RIGHT_LABELS = "fedavg, right labels"
_ABLATIONS = ("no-relabel", "no-distill", "no-logit-adjust", "no-distance-aware")
_PLOTTED = ("oct-fedsir", "spectral-pruning", "rofl", "fedcorr", "fedavg", "concord-fast")


def cells_by_method(data: str) -> dict[str, list[Row]]:
    """The scores and the condition of every cell of the grid, which must be finished."""
    outcomes = GridFolder(_RESULTS / data).outcomes()
    by_method = defaultdict(list)
    for cell in read_grid("frozen-trunk", {}).cells:
        condition = {"alpha": cell.split.alpha, "kind": cell.noise.kind, "rate": cell.noise.rate, "seed": cell.seed}
        by_method[_RIGHT_LABELS if cell.is_ceiling else cell.name].append(outcomes[cell.key].scores | condition)
    return by_method


def ablation_costs(by_method: dict[str, list[Row]]) -> list[list[str]]:
    """The accuracy and macro-F1 that `oct-fedsir` loses without each part, on the seeds that have the ablation."""
    lines = []
    for name in _ABLATIONS:
        seeds = {row["seed"] for row in by_method[name]}
        whole = [row for row in by_method["oct-fedsir"] if row["seed"] in seeds]
        losses = [_percent(whole, measure) - _percent(by_method[name], measure) for measure in ("accuracy", "macro_f1")]
        lines.append([name, *(f"{loss:.1f}" for loss in losses)])
    return lines


def _percent(rows: Sequence[Row], measure: str) -> float:
    return 100 * fmean(row[measure] for row in rows)


def _accuracy(rows: Sequence[Row], **where: object) -> float:
    return _percent([row for row in rows if where.items() <= row.items()], "accuracy")


def draw(results: dict[str, dict[str, list[Row]]]) -> None:
    """Plot accuracy against the noise rate, for each data set and kind of noise."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(len(results), 2, sharex="col", sharey="row", squeeze=False)
    legend = {}
    for row, (data, by_method) in zip(panels, results.items(), strict=True):
        for panel, kind in zip(row, ("symmetric", "asymmetric"), strict=True):
            for colour, name in enumerate(_PLOTTED):
                rates = sorted({cell["rate"] for cell in by_method[name] if cell["kind"] == kind})
                accuracies = [_accuracy(by_method[name], kind=kind, rate=rate) for rate in rates]
                (legend[name],) = panel.plot(rates, accuracies, marker="o", color=f"C{colour}")
            legend[_RIGHT_LABELS] = panel.axhline(_accuracy(by_method[_RIGHT_LABELS]), color="black", linestyle="--")
            panel.set_title(f"{data}, {kind} noise", loc="left", fontsize=11)
            panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Share of wrong labels at three sites of five", fontsize=10)
    figure.supylabel("Test accuracy (%), mean over α", fontsize=10)
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    figure.savefig(_PLOT, dpi=100)


def main() -> None:
    """Print each data set's table, and draw the plot."""
    results = {data: cells_by_method(data) for data in _DATA_SETS}
    for data, by_method in results.items():
        lines = []
        for name, rows in by_method.items():
            by_alpha = [f"{_accuracy(rows, alpha=alpha):.1f}" for alpha in _ALPHAS]
            lines.append([name, len(rows), *(mean_percent(rows, measure) for measure in _MEASURES), *by_alpha])
        print_table([data, "cells", *_MEASURES, *(f"accuracy at α {alpha}" for alpha in _ALPHAS)], lines)
        print_table([data, "accuracy lost", "macro-F1 lost"], ablation_costs(by_method))
    draw(results)


if __name__ == "__main__":
    main()
