"""The layout of a method's evidence on a site, and of its other measures. Unknown names are shown too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octfl.reporting.wording import percent, plain

_SHARES = {"noise_rate", "agreement", "estimated_noise"}
_NAMES = {
    "noise_rate": "Estimated share of wrong labels",
    "agreement": "Agreement of the classifier with the labels",
    "log_likelihood_gain": "Log-likelihood gain",
    "table_needed": "Flagged by the likelihood test",
    "flagged": "Scans flagged",
    "withheld": "Labels withheld",
    "synthetic": "Synthetic scans",
    "mean_similarity": "Mean similarity of its classes",
    "mean_square_similarity": "Mean square similarity",
    "max_similarity": "Greatest similarity",
}


@dataclass(frozen=True)
class Cell:
    """A cell of a `Matrix`. `strength` is the depth of its colour, from 0 to 1."""

    text: str
    strength: float = 0
    diagonal: bool = False


@dataclass(frozen=True)
class Matrix:
    """A table of numbers. `down` and `across` say what its rows and columns are."""

    title: str
    down: str
    across: str
    columns: list[str]
    rows: dict[str, list[Cell]]


def is_number(value: object) -> bool:
    """Tell whether the value is a number, and not a boolean."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def name_of(key: str) -> str:
    """Return a measure's name for readers."""
    return _NAMES.get(key) or key.replace("_", " ").capitalize()


def count_matrix(
    title: str,
    down: str,
    across: str,
    rows: Mapping[str, Mapping[str, float]],
    coarse_labels: Mapping[str, Sequence[str]] | None = None,
) -> Matrix:
    """Build a matrix of counts by class, coloured by their share of the row. A coarse label agrees with its classes."""
    agreeing = {name: [name] for name in rows} | dict(coarse_labels or {})
    cells = {
        name: [Cell(f"{n:,.0f}", n / (sum(row.values()) or 1), column in agreeing[name]) for column, n in row.items()]
        for name, row in rows.items()
    }
    return Matrix(title, down, across, list(next(iter(rows.values()))), cells)


def confusion_matrix(table: Sequence[Sequence[int]], classes: Sequence[str], unit: str) -> Matrix:
    """Build the matrix of scans or eyes by label and by prediction."""
    rows = {name: dict(zip(classes, row, strict=True)) for name, row in zip(classes, table, strict=True)}
    return count_matrix(f"Confusion matrix, in {unit}", "label", "predicted", rows)


def _matrix(key: str, rows: Mapping[str, Mapping[str, Any]]) -> Matrix:
    if key == "recorded_as":
        return count_matrix("Estimated noise matrix, in scans", "recorded as", "probably is", rows)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if key == "class_similarity":  # all similarities lie near 1, so the colour is a high power of them
        alike = {}
        for name, row in rows.items():
            alike[name] = [Cell("–") if other == name else Cell(f"{s:.2f}", s**6) for other, s in row.items()]
        return Matrix("Class similarity, from 0 to 1", "", "", columns, alike)
    cells = {name: [Cell(plain(row.get(column))) for column in columns] for name, row in rows.items()}
    return Matrix(name_of(key), "", "", columns, cells)


def lay_out(found: Mapping[str, Any]) -> tuple[dict[str, str], list[Matrix]]:
    """Sort measures into single values, by name, and matrices."""
    facts = {}
    matrices = []
    for key, value in found.items():
        if isinstance(value, dict) and value and all(isinstance(row, dict) for row in value.values()):
            matrices.append(_matrix(key, value))
        else:
            facts[name_of(key)] = percent(value) if key in _SHARES and is_number(value) else plain(value)
    return facts, matrices


class Confusion(NamedTuple):
    """An estimated number of scans that are `likely` of one class, and `recorded` as another."""

    scans: float
    likely: str
    recorded: str


def largest_confusions(evidence: Mapping[str, Any]) -> list[Confusion]:
    """List the estimated noise matrix's cells off the diagonal that round to two scans or more, largest first."""
    confusions = [
        Confusion(scans, likely, recorded)
        for recorded, row in evidence.get("recorded_as", {}).items()
        for likely, scans in row.items()
        if likely != recorded and scans >= 1.5
    ]
    return sorted(confusions, reverse=True)
