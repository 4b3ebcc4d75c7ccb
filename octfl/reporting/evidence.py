"""The layout of a method's evidence on a site, and of its other measures. Unknown names are shown too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octfl.reporting.wording import percent, plain

_SHARES = {"noise_rate", "agreement", "estimated_noise"}
_NAMES = {
    "noise_rate": "Estimated share of wrong labels",
    "agreement": "Scans that look like their label",
    "log_likelihood_gain": "Log-likelihood gain",
    "table_needed": "Flagged by the test",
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


def count_matrix(title: str, down: str, across: str, rows: Mapping[str, Mapping[str, float]]) -> Matrix:
    """Build a matrix of counts by class, coloured by their share of the row."""
    cells = {
        name: [Cell(f"{n:,.0f}", n / (sum(row.values()) or 1), column == name) for column, n in row.items()]
        for name, row in rows.items()
    }
    return Matrix(title, down, across, list(next(iter(rows.values()))), cells)


def confusion_matrix(table: Sequence[Sequence[int]], classes: Sequence[str]) -> Matrix:
    """Build the matrix of scans by label and by prediction."""
    rows = {name: dict(zip(classes, row, strict=True)) for name, row in zip(classes, table, strict=True)}
    return count_matrix("Confusion matrix, in scans", "label", "predicted", rows)


def _matrix(key: str, rows: Mapping[str, Mapping[str, Any]]) -> Matrix:
    if key == "recorded_as":
        return count_matrix("Estimated noise matrix, in scans", "recorded as", "probably is", rows)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if key == "class_similarity":  # features share much, so all lie near 1 and a power tells them apart
        alike = {
            a: [Cell("–") if a == b else Cell(f"{row[b]:.2f}", row[b] ** 6) for b in row] for a, row in rows.items()
        }
        return Matrix("Class similarity, from 0 to 1", "", "", columns, alike)
    cells = {name: [Cell(plain(row.get(column))) for column in columns] for name, row in rows.items()}
    return Matrix(name_of(key), "", "", columns, cells)


def lay_out(found: Mapping[str, Any]) -> tuple[dict[str, str], list[Matrix]]:
    """Sort measures into single values, by name, and matrices."""
    facts, matrices = {}, []
    for key, value in found.items():
        if isinstance(value, dict) and value and all(isinstance(row, dict) for row in value.values()):
            matrices.append(_matrix(key, value))
        else:
            facts[name_of(key)] = percent(value) if key in _SHARES and is_number(value) else plain(value)
    return facts, matrices


def largest_confusions(evidence: Mapping[str, Any]) -> list[tuple[float, str, str]]:
    """List (scans, true class, recorded label) off the estimated noise matrix's diagonal, largest first."""
    counts = evidence.get("recorded_as", {})
    pairs = [(n, true, said) for said, row in counts.items() for true, n in row.items() if true != said and n >= 1.5]
    return sorted(pairs, reverse=True)
