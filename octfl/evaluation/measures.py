"""All of a model's measures: those of a run's summary, and those that `octfl evaluate` gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octfl.evaluation.calibration import brier_score, calibration_error, reliability
from octfl.evaluation.cases import Answers
from octfl.evaluation.counts import count_table
from octfl.evaluation.intervals import auc, mean_of, proportion
from octfl.evaluation.scores import ClassScores, DetailedScores, Estimate

_NEVER_PREDICTED = ClassScores(
    samples=0, patients=0, sensitivity=Estimate(value=0, low=0, high=0), specificity=None, auc=None
)


def _against_the_rest(answers: Answers, c: int) -> ClassScores:
    positive = answers.labels == c
    predicted = answers.predictions == c
    return ClassScores(
        samples=int(positive.sum()),
        patients=len(np.unique(answers.patients[positive])),
        sensitivity=proportion(predicted[positive], answers.patients[positive]),
        specificity=proportion(~predicted[~positive], answers.patients[~positive]),
        auc=auc(answers.probabilities[:, c], positive, answers.patients),
    )


def by_class(answers: Answers, classes: Sequence[str]) -> DetailedScores:
    """Estimate the accuracy, and score each of the model's `classes` against the rest."""
    accuracy = proportion(answers.correct, answers.patients)
    assert accuracy is not None
    return DetailedScores(
        samples=len(answers.labels),
        patients=len(np.unique(answers.patients)),
        accuracy=accuracy,
        classes={name: _against_the_rest(answers, c) for c, name in enumerate(classes)},
    )


def _as_json(**estimates: Estimate | None) -> dict[str, Any]:
    """Each measure as a number or None, and their intervals apart."""
    values = {name: e.value if e else None for name, e in estimates.items()}
    intervals = {name: [e.low, e.high] if e and e.low is not None else None for name, e in estimates.items()}
    return values | {"intervals": intervals}


def _calibration(answers: Answers) -> dict[str, Any]:
    bins = reliability(answers)
    return {
        "expected_calibration_error": calibration_error(bins),
        **_as_json(brier_score=brier_score(answers)),
        "reliability": [vars(row) | _as_json(accuracy=row.accuracy) for row in bins],
    }


def measure(
    probabilities: np.ndarray, names: Sequence[str], known: Sequence[str], patients: np.ndarray, groups: np.ndarray
) -> dict[str, Any]:
    """Score `probabilities`, (N, C) over the `known` classes, against the N labels in `names`.

    Args:
        names: A label that is not known counts as a mistake.
        patients: Shape (N,). The patients to count.
        groups: Shape (N,). The units that the intervals take to be independent.
    """
    unknown = sorted(set(names) - set(known))
    classes = [*known, *unknown]
    labels = np.array([classes.index(name) for name in names])
    answers = Answers(probabilities, labels, groups)
    detail = by_class(answers, known)
    class_scores = detail.classes | dict.fromkeys(unknown, _NEVER_PREDICTED)
    table = count_table(labels, answers.predictions, len(classes))[:, : len(known)]
    is_known = labels < len(known)
    return {
        "samples": len(labels),
        "patients": len(np.unique(patients)),
        **_as_json(
            accuracy=detail.accuracy,
            balanced_accuracy=mean_of([found.sensitivity for found in class_scores.values() if found.sensitivity]),
            accuracy_on_known_classes=proportion(answers.correct[is_known], groups[is_known]),
        ),
        "classes": {
            name: {
                "samples": int(table[c].sum()),
                "patients": len(np.unique(patients[labels == c])),
                **_as_json(sensitivity=found.sensitivity, specificity=found.specificity, auc=found.auc),
            }
            for c, (name, found) in enumerate(class_scores.items())
        },
        "unknown_classes": unknown,
        "confusion": {name: dict(zip(known, table[c].tolist(), strict=True)) for c, name in enumerate(classes)},
        "calibration": _calibration(answers),
    }
