"""The tables of the label check's benchmark. Shares are means over runs, but for those by confidence."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.common import print_table

GRID, SOURCES, SWEEP = "grid", "three sources", "sweep"
CONFIDENCES = (0.7, 0.8, 0.9, 0.99)
"""Where each range of confidence begins."""
Row = dict[str, Any]
_HEADER = ["runs", "clean sites: clean", "accused", "noisy sites found", "edits", "recovery", "precision"]


def _grouped(rows: Iterable[Row], key: Callable[[Row], tuple[str, ...]]) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row["case"])].append(row)
    return groups


def _scores(rows: list[Row]) -> list[object]:
    shares = ([row[key] for row in rows if row[key] is not None] for key in ("recovery", "precision"))
    return [sum(row["edits"] for row in rows), *(float(mean(values)) if values else None for values in shares)]


def _cells(rows: list[Row]) -> list[object]:
    sites = [(site in row["noisy_sites"], verdict) for row in rows for site, verdict in row["sites"].items()]
    clean, noisy = ([verdict for is_noisy, verdict in sites if is_noisy == kind] for kind in (False, True))
    of_clean = [f"{clean.count('clean')} of {len(clean)}", clean.count("noisy")] if clean else [None, None]
    return [len(rows), *of_clean, f"{noisy.count('noisy')} of {len(noisy)}" if noisy else None, *_scores(rows)]


def _noise(case: Row) -> str:
    if not case["rate"]:
        return "published labels"
    if case["scenario"] == SOURCES:
        return f"symmetric {case['rate']} at `{case['noisy']}`"
    return f"{case['noise']} {case['rate']}" + ", all sites" * (case["noisy"] == case["sites"])


def _print_reliability(rows: list[Row]) -> None:
    table: list[list[object]] = []
    for (data,), group in _grouped(rows, lambda case: (f"`{case['data']}`",)).items():
        counts = np.sum([row["by_confidence"] for row in group], axis=0)
        table.append([data, *(f"{right / max(edits, 1):.1%} of {edits:,}" for edits, right in counts)])
    ranges = [f"{low}–{high}" for low, high in zip(CONFIDENCES, [*CONFIDENCES[1:], 1], strict=True)]
    print_table(["confidence", *ranges], table)


def print_tables(rows: list[Row]) -> None:
    """Print the grid beside cleanlab, the share of right edits by confidence, the sweep, and the hard cases."""
    by_scenario = _grouped(rows, lambda case: (case["scenario"],))
    grid, sources, sweep = (by_scenario.pop((name,), []) for name in (GRID, SOURCES, SWEEP))
    compared = _grouped(grid + sources, lambda case: (f"`{case['data']}`" if "data" in case else SOURCES, _noise(case)))
    print_table(
        ["data", "noise", *_HEADER, "cleanlab: edits", "recovery", "precision"],
        [[*key, *_cells(group), *_scores([row["cleanlab"] for row in group])] for key, group in compared.items()],
    )
    _print_reliability(grid)
    swept = _grouped(sweep, lambda case: (case["noise"] if case["rate"] else "published labels",))
    swept |= _grouped(sweep, lambda case: (f"all, α = {case['alpha']}",)) | _grouped(sweep, lambda _: ("all",))
    print_table(["noise", *_HEADER], [[*key, *_cells(group)] for key, group in swept.items()])
    hardest_first = sorted(chain(*by_scenario.values()), key=lambda row: row["case"]["data"] != "octdl")
    hard = _grouped(hardest_first, lambda case: (f"`{case['data']}`", case["scenario"]))
    print_table(["data", "case", *_HEADER], [[*key, *_cells(group)] for key, group in hard.items()])
