"""Result files, which have one row for each measured case, and the tables made from them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from octfl.experiments.grid.hardware import machine

Case = dict[str, Any]
"""What tells one measurement from another."""
Row = dict[str, Any]
"""A measurement's values. In a result file it also has its `case` and `machine`."""


def read_rows(path: Path) -> list[Row]:
    """The rows of a result file, or none if it does not exist."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def append_row(path: Path, case: Case, values: Row) -> None:
    """Add a measurement to a result file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps({"case": case, **values, "machine": machine(case.get("device", "auto"))}) + "\n")


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    """Group rows by these keys of their cases."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row["case"].get(key) for key in keys)].append(row)
    return groups


def mean_percent(rows: Iterable[Row], key: str) -> str | None:
    """The mean of a share as a percentage, over the rows that have it."""
    values = [row[key] for row in rows if row.get(key) is not None]
    return f"{fmean(values):.1%}" if values else None


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    print(tabulate(lines, header, tablefmt="github", missingval="–", disable_numparse=True), end="\n\n")
