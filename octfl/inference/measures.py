"""The measures that `octfl evaluate` gives, as plain values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octfl.reporting.calibration import brier_score, calibration_error, reliability
from octfl.reporting.intervals import by_class, mean_of, proportion
from octfl.reporting.summary import ClassScores, Estimate
from octfl.training.loop import count_table


def _plain(**estimates: Estimate | None) -> dict[str, Any]:
    """Each measure as a number or None, and their intervals apart."""
    intervals = {name: [e.low, e.high] if e and e.low is not None else None for name, e in estimates.items()}
    return {name: e.value if e else None for name, e in estimates.items()} | {"intervals": intervals}


def _calibration(probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    bins = reliability(probabilities, labels, groups)
    return {
        "expected_calibration_error": calibration_error(bins),
        **_plain(brier_score=brier_score(probabilities, labels, groups)),
        "reliability": [vars(row) | _plain(accuracy=row.accuracy) for row in bins],
    }


def measure(
    probabilities: np.ndarray, names: Sequence[str], known: Sequence[str], patients: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    """Score `probabilities`, (N, C) over the `known` classes, against the N labels in `names`.

    A label that is not known counts as a mistake. `patients` and `groups` are (N,): the first are counted, and the
    intervals take the second to be independent.
    """
    classes = [*known, *sorted(set(names) - set(known))]
    labels, predicted = np.array([classes.index(name) for name in names]), probabilities.argmax(axis=1)
    detail, answerable = by_class(probabilities, labels, groups, known), labels < len(known)
    never = ClassScores(
        samples=0, patients=0, sensitivity=Estimate(value=0, low=0, high=0), specificity=None, auroc=None
    )
    scores = [detail.classes.get(name, never) for name in classes]
    table = count_table(labels, predicted, len(classes))[:, : len(known)]
    return {
        "samples": len(labels),
        "patients": len(np.unique(patients)),
        **_plain(
            accuracy=detail.accuracy,
            balanced_accuracy=mean_of([found.sensitivity for found in scores if found.sensitivity]),
            accuracy_on_known_classes=proportion((predicted == labels)[answerable], groups[answerable]),
        ),
        "classes": {
            name: {
                "samples": int(table[c].sum()),
                "patients": len(np.unique(patients[labels == c])),
                **_plain(sensitivity=found.sensitivity, specificity=found.specificity, auc=found.auroc),
            }
            for c, (name, found) in enumerate(zip(classes, scores, strict=True))
        },
        "unknown_classes": classes[len(known) :],
        "confusion": {name: dict(zip(known, table[c].tolist(), strict=True)) for c, name in enumerate(classes)},
        "calibration": _calibration(probabilities, labels, groups),
    }
