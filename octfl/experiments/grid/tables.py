"""A grid's results as CSV and as Markdown tables."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tabulate import tabulate

from octfl.common.text import printable
from octfl.experiments.grid.cells import NO_NOISE, Cell, Grid, Split
from octfl.experiments.grid.folder import Outcomes
from octfl.reporting.wording import duration
from octfl.storage.files import write_atomic, write_csv
from octfl.storage.versions import Version

Row = dict[str, Any]
_SHARES = {
    "accuracy": "accuracy",
    "gap": "gap to ceiling",
    "macro_f1": "macro-F1",
    "identification": "sites judged right",
    "recovery": "recovery",
    "precision": "precision",
    "false_corrections": "false corrections",
}
_MEASURES = (*_SHARES, "edits", "seconds")
_LEGEND = (
    "Figures are percentages, as mean ± standard deviation over seeds. The ceiling is `fedavg` under no noise. A gap "
    "is the ceiling's accuracy less the method's, on the same split with the same seed, so lower is better."
)


def _identifying_columns(cell: Cell) -> Row:
    return {
        "format": Version.GRID_TABLE,
        "name": cell.name,
        "method": cell.method,
        **cell.split.model_dump(),
        "noise": cell.noise.family,
        "rate": cell.noise.rate,
    }


def cell_rows(cells: Sequence[Cell], outcomes: Outcomes) -> list[Row]:
    """Build the rows of `results.csv`: one for each cell, finished or not."""
    accuracy = {key: outcome.scores.get("accuracy") for key, outcome in outcomes.items()}
    ceilings = {(cell.split, cell.seed): accuracy.get(cell.key) for cell in cells if cell.is_ceiling}
    rows = []
    for cell in cells:
        row: Row = _identifying_columns(cell) | {"seed": cell.seed, "status": "waiting"}
        row |= dict.fromkeys((*_MEASURES, "hardware", "message"))
        outcome = outcomes.get(cell.key)
        if outcome:
            row |= outcome.model_dump(include={"status", "hardware", "message"})
            row |= {name: outcome.scores.get(name) for name in _MEASURES}
            row["seconds"] = outcome.seconds if outcome.status == "done" else None
        ceiling = ceilings.get((cell.split, cell.seed))
        if ceiling is not None and row["accuracy"] is not None:
            row["gap"] = ceiling - row["accuracy"]
        rows.append(row | {"folder": f"cells/{cell.key}"})
    return rows


@dataclass
class Group:
    """One method's finished cells in one condition, which differ only in their seed."""

    cells: list[Cell]
    rows: list[Row]

    def _values(self, measure: str) -> list[float]:
        return [row[measure] for row in self.rows if row[measure] is not None]

    def mean(self, measure: str) -> float | None:
        """Compute a measure's mean, if any cell has the measure."""
        values = self._values(measure)
        return fmean(values) if values else None

    def deviation(self, measure: str) -> float | None:
        """Compute a measure's sample standard deviation, if at least two cells have the measure."""
        values = self._values(measure)
        return stdev(values) if len(values) > 1 else None

    def text(self, measure: str) -> str:
        """Format the mean and standard deviation in per cent."""
        mean = self.mean(measure)
        deviation = self.deviation(measure)
        if mean is None:
            return "–"
        if deviation is None:
            return f"{100 * mean:z.1f}"
        return f"{100 * mean:z.1f} ± {100 * deviation:.1f}"


Groups = dict[Split, dict[str, dict[str, Group]]]
"""Groups by split, by the noise as text, and by the method's or variant's name."""


def grouped(cells: Sequence[Cell], rows: Sequence[Row]) -> Groups:
    """Group the finished cells, with no noise first and then each kind by its rate."""
    finished = [(cell, row) for cell, row in zip(cells, rows, strict=True) if row["status"] == "done"]
    finished.sort(key=lambda pair: (pair[1]["rate"] > 0, pair[1]["noise"], pair[1]["rate"]))
    groups: Groups = {cell.split: {} for cell in cells}
    for cell, row in finished:
        by_name = groups[cell.split].setdefault(str(cell.noise), {})
        group = by_name.setdefault(cell.name, Group([], []))
        group.cells.append(cell)
        group.rows.append(row)
    return {split: by_noise for split, by_noise in groups.items() if by_noise}


def with_accuracy(by_name: dict[str, Group]) -> dict[str, Group]:
    """Select the methods that have a test accuracy."""
    return {name: group for name, group in by_name.items() if group.mean("accuracy") is not None}


def ranked(by_name: dict[str, Group]) -> list[tuple[str, Group]]:
    """Rank the methods, best first: by the gap if all have one, since it stays fair when their seeds differ."""
    scored = with_accuracy(by_name)
    if all(group.mean("gap") is not None for group in scored.values()):
        order = sorted(scored, key=lambda name: scored[name].mean("gap") or 0)
    else:
        order = sorted(scored, key=lambda name: scored[name].mean("accuracy") or 0, reverse=True)
    unscored = [name for name in by_name if name not in scored]
    return [(name, by_name[name]) for name in order + unscored]


def _conditions(groups: Groups) -> list[tuple[str, dict[str, Group]]]:
    """List the noise and the groups of each combination of split and noise."""
    return [condition for by_noise in groups.values() for condition in by_noise.items()]


def _summary_rows(groups: Groups) -> Iterator[Row]:
    for _, by_name in _conditions(groups):
        for group in by_name.values():
            row = _identifying_columns(group.cells[0]) | {"seeds": len(group.rows)}
            for measure in _MEASURES:
                row[f"{measure}_mean"] = group.mean(measure)
                row[f"{measure}_sd"] = group.deviation(measure)
            yield row


def _markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table that also lines up as plain text."""
    escaped = [[printable(str(cell)).replace("|", "\\|").replace("<", "\\<") for cell in row] for row in rows]
    return tabulate(escaped, header, tablefmt="github", disable_numparse=True)


def _condition_table(by_name: dict[str, Group]) -> str:
    shown = [measure for measure in _SHARES if any(group.mean(measure) is not None for group in by_name.values())]
    rows = []
    for name, group in ranked(by_name):
        title = f"{name} (ceiling)" if group.cells[0].is_ceiling else name
        rows.append([title, len(group.rows), *map(group.text, shown), duration(group.mean("seconds") or 0)])
    return _markdown(["method", "seeds", *(_SHARES[measure] for measure in shown), "time"], rows)


def _means(group: Group) -> Row:
    return {measure: group.mean(measure) for measure in _SHARES}


def _overall_section(groups: Groups) -> list[str]:
    """Tabulate the means over the noisy conditions, for the methods that have an accuracy in every one."""
    conditions = [with_accuracy(by_name) for noise, by_name in _conditions(groups) if noise != str(NO_NOISE)]
    if len(conditions) < 2:
        return []
    pooled = {}
    for name in conditions[0]:
        if all(name in by_name for by_name in conditions):
            over_conditions = Group([], [_means(by_name[name]) for by_name in conditions])
            pooled[name] = Group([], [_means(over_conditions)])  # one row, so that no deviation is shown
    if not pooled:
        return []
    rows = [[name, *map(group.text, _SHARES)] for name, group in ranked(pooled)]
    return [f"## The mean over {len(conditions)} noisy conditions", _markdown(["method", *_SHARES.values()], rows)]


def _failures_section(cells: Sequence[Cell], rows: Sequence[Row]) -> list[str]:
    failures = [(cell, row["status"], row["message"]) for cell, row in zip(cells, rows, strict=True) if row["message"]]
    return ["## Cells without a result", _markdown(["cell", "status", "why"], failures)] if failures else []


def _hardware_section(rows: Sequence[Row]) -> list[str]:
    seconds = defaultdict(list)
    for row in rows:
        if row["status"] == "done":
            seconds[row["hardware"]].append(row["seconds"])
    machines = [(machine, len(times), duration(sum(times))) for machine, times in seconds.items()]
    return ["## Hardware", _markdown(["machine", "cells", "time"], machines)] if machines else []


def tables(grid: Grid, rows: Sequence[Row]) -> str:
    """Build the text of `tables.md`."""
    groups = grouped(grid.cells, rows)
    counts = Counter(row["status"] for row in rows)
    progress = ", ".join(f"{count} {status}" for status, count in counts.items())
    parts = [f"# {printable(grid.name)}", grid.description, f"Cells: {progress}. {_LEGEND}"]
    parts += _overall_section(groups)
    for split, by_noise in groups.items():
        parts.append(f"## {split}")
        for noise, by_name in by_noise.items():
            parts += [f"### {noise.capitalize()}", _condition_table(by_name)]
    parts += _failures_section(grid.cells, rows)
    parts += _hardware_section(rows)
    return "\n\n".join(part for part in parts if part) + "\n"


def _save_rows(path: Path, rows: Sequence[Row]) -> None:
    if not rows:
        return
    rounded = [[round(value, 6) if isinstance(value, float) else value for value in row.values()] for row in rows]
    text = io.StringIO()
    write_csv(text, [list(rows[0]), *rounded])
    write_atomic(path, text.getvalue())


def write_tables(folder: Path, grid: Grid, rows: Sequence[Row]) -> None:
    """Write `results.csv`, `summary.csv` and `tables.md`."""
    _save_rows(folder / "results.csv", rows)
    _save_rows(folder / "summary.csv", list(_summary_rows(grouped(grid.cells, rows))))
    write_atomic(folder / "tables.md", tables(grid, rows))
