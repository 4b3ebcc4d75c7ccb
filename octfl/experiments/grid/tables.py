"""A grid's results as CSV and as Markdown tables."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from octfl.common.text import printable
from octfl.experiments.grid.file import Cell, Grid, NoiseModel, Split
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


def _where(cell: Cell) -> Row:
    noise = {"noise": cell.noise.family, "rate": cell.noise.rate}
    return {"format": Version.GRID_TABLE, "name": cell.name, "method": cell.method, **cell.split.model_dump(), **noise}


def cell_rows(cells: Sequence[Cell], outcomes: Outcomes) -> list[Row]:
    """Build the rows of `results.csv`: one for each cell, finished or not."""
    accuracy = {key: outcome.scores.get("accuracy") for key, outcome in outcomes.items()}
    ceilings = {(cell.split, cell.seed): accuracy.get(cell.key) for cell in cells if cell.is_ceiling}
    rows = []
    for cell in cells:
        row: Row = _where(cell) | {"seed": cell.seed, "status": "waiting"}
        row |= dict.fromkeys((*_MEASURES, "hardware", "message"))
        if outcome := outcomes.get(cell.key):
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

    def mean_and_sd(self, measure: str) -> tuple[float | None, float | None]:
        """Compute the mean, and the sample standard deviation if there are two values."""
        values = [row[measure] for row in self.rows if row[measure] is not None]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None

    def text(self, measure: str) -> str:
        """Format the mean and standard deviation in per cent."""
        mean, deviation = self.mean_and_sd(measure)
        if mean is None:
            return "–"
        return f"{100 * mean:z.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")


Groups = dict[Split, dict[str, dict[str, Group]]]
"""Groups by split, by the noise as text, and by the method's or variant's name."""


def grouped(cells: Sequence[Cell], rows: Sequence[Row]) -> Groups:
    """Group the finished cells, with no noise first and then each kind by its rate."""

    def order(noise: NoiseModel) -> tuple[bool, str, float]:
        return bool(noise.rate), noise.family, noise.rate

    groups: Groups = {cell.split: defaultdict(dict) for cell in cells}
    for cell, row in sorted(zip(cells, rows, strict=True), key=lambda pair: order(pair[0].noise)):
        if row["status"] == "done":
            group = groups[cell.split][str(cell.noise)].setdefault(cell.name, Group([], []))
            group.cells.append(cell)
            group.rows.append(row)
    return {split: dict(by_noise) for split, by_noise in groups.items() if by_noise}


def ranked(by_name: dict[str, Group]) -> list[tuple[str, Group]]:
    """Rank the methods, best first: by the gap if all have one, since it stays fair when their seeds differ."""
    scored = {name: group for name, group in by_name.items() if group.mean_and_sd("accuracy")[0] is not None}
    paired = all(group.mean_and_sd("gap")[0] is not None for group in scored.values())
    measure, sign = ("gap", 1) if paired else ("accuracy", -1)
    order = sorted(scored, key=lambda name: sign * (scored[name].mean_and_sd(measure)[0] or 0))
    return [(name, by_name[name]) for name in dict.fromkeys([*order, *by_name])]


def _summary_rows(groups: Groups) -> Iterator[Row]:
    for by_noise in groups.values():
        for group in (group for by_name in by_noise.values() for group in by_name.values()):
            row = _where(group.cells[0]) | {"seeds": len(group.rows)}
            for measure in _MEASURES:
                row[f"{measure}_mean"], row[f"{measure}_sd"] = group.mean_and_sd(measure)
            yield row


def _markdown(rows: Sequence[Sequence[object]]) -> str:
    """Format a Markdown table that also lines up as plain text."""
    cells = [[printable(str(cell)).replace("|", "\\|").replace("<", "\\<") for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _condition_table(by_name: dict[str, Group]) -> str:
    shown = [measure for measure in _SHARES if any(group.text(measure) != "–" for group in by_name.values())]
    rows = [
        [
            f"{name} (ceiling)" if group.cells[0].is_ceiling else name,
            len(group.rows),
            *map(group.text, shown),
            duration(group.mean_and_sd("seconds")[0] or 0),
        ]
        for name, group in ranked(by_name)
    ]
    return _markdown([["method", "seeds", *(_SHARES[measure] for measure in shown), "time"], *rows])


def _overall_table(groups: Groups) -> Iterator[str]:
    """Tabulate the means over the noisy conditions, for the methods that have an accuracy in every one."""
    conditions = [by_name for by_noise in groups.values() for noise, by_name in by_noise.items() if noise != "no noise"]
    pooled = {}
    for name in conditions[0] if len(conditions) > 1 else ():
        if all(name in by_name and by_name[name].mean_and_sd("accuracy")[0] is not None for by_name in conditions):
            means = [{m: by_name[name].mean_and_sd(m)[0] for m in _SHARES} for by_name in conditions]
            pooled[name] = Group([], [{m: Group([], means).mean_and_sd(m)[0] for m in _SHARES}])
    if pooled:
        yield f"## The mean over {len(conditions)} noisy conditions"
        rows = [[name, *map(group.text, _SHARES)] for name, group in ranked(pooled)]
        yield _markdown([["method", *_SHARES.values()], *rows])


def tables(grid: Grid, rows: Sequence[Row]) -> str:
    """Build the text of `tables.md`."""
    groups, counts = grouped(grid.cells, rows), Counter(row["status"] for row in rows)
    progress = ", ".join(f"{count} {status}" for status, count in counts.items())
    parts = [f"# {printable(grid.name)}", grid.description, f"Cells: {progress}. {_LEGEND}", *_overall_table(groups)]
    for split, by_noise in groups.items():
        parts.append(f"## {split}")
        for noise, by_name in by_noise.items():
            parts += [f"### {noise.capitalize()}", _condition_table(by_name)]
    if trouble := [(c, r["status"], r["message"]) for c, r in zip(grid.cells, rows, strict=True) if r["message"]]:
        parts += ["## Cells without a result", _markdown([("cell", "status", "why"), *trouble])]
    if machines := Counter(row["hardware"] for row in rows if row["status"] == "done"):
        seconds = {m: sum(row["seconds"] or 0 for row in rows if row["hardware"] == m) for m in machines}
        listed = [(m, count, duration(seconds[m])) for m, count in machines.items()]
        parts += ["## Hardware", _markdown([("machine", "cells", "time"), *listed])]
    return "\n\n".join(filter(None, parts)) + "\n"


def _save_rows(path: Path, rows: Iterable[Row]) -> None:
    rows, text = list(rows), io.StringIO()
    if rows:
        values = ([round(v, 6) if isinstance(v, float) else v for v in row.values()] for row in rows)
        write_csv(text, [list(rows[0]), *values])
        write_atomic(path, text.getvalue())


def write_tables(folder: Path, grid: Grid, rows: Sequence[Row]) -> None:
    """Write `results.csv`, `summary.csv` and `tables.md`."""
    _save_rows(folder / "results.csv", rows)
    _save_rows(folder / "summary.csv", _summary_rows(grouped(grid.cells, rows)))
    write_atomic(folder / "tables.md", tables(grid, rows))
