"""Measures of a model, from counts of scans by label (rows) and prediction (columns)."""

from typing import Any

import numpy as np


def scores(table: np.ndarray | None) -> dict[str, Any] | None:
    """Accuracy, and F1 averaged over the classes that occur as a label or a prediction. None without scans."""
    if table is None or not table.sum():
        return None
    hits, mentions = np.diag(table), table.sum(axis=0) + table.sum(axis=1)
    return {
        "accuracy": float(hits.sum() / table.sum()),
        "macro_f1": float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean()),
    }
