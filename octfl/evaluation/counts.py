"""Confusion matrices, which add up over sites, and the scores made from them.

Rows are labels, and columns are predictions.
"""

from collections.abc import Iterable

import numpy as np

from octfl.evaluation.scores import Scores


def count_table(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    """The confusion matrix, (C, C), of `labels` and `predictions`, both (N,)."""
    return np.bincount(labels * classes + predictions, minlength=classes**2).reshape(classes, classes)


def pooled(tables: Iterable[np.ndarray]) -> np.ndarray | None:
    """The confusion matrix of several sites together, or None if there are none."""
    listed = list(tables)
    return np.sum(listed, axis=0) if listed else None


def scores(confusion: np.ndarray | None, *, with_counts: bool = False) -> Scores | None:
    """Compute accuracy, and F1 averaged over the classes that occur as a label or a prediction. None without scans."""
    if confusion is None or not confusion.sum():
        return None
    hits = np.diag(confusion)
    occurrences = confusion.sum(axis=0) + confusion.sum(axis=1)
    occurs = occurrences > 0
    f1 = 2 * hits[occurs] / occurrences[occurs]
    result = Scores(accuracy=hits.sum() / confusion.sum(), macro_f1=f1.mean())
    if with_counts:
        result.samples = int(confusion.sum())
        result.confusion = confusion.tolist()
    return result


def no_better_than_majority_class(confusion: np.ndarray) -> bool:
    """Whether always predicting the commonest of several classes would be right at least as often."""
    class_sizes = confusion.sum(axis=1)
    return bool(np.count_nonzero(class_sizes) >= 2 and confusion.trace() <= class_sizes.max())
