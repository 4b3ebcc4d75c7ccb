"""The passes at the coordinator. In them, the classifier and the sites' models of their labels improve each other.

A pass is one exchange. The sites fit their models under the classifier, and send their shares of the next one.
"""

import numpy as np

from octfl.methods.label_check import client
from octfl.methods.label_check.case_calibration import next_calibration
from octfl.methods.label_check.messages import Beginning, Classifier, Pass
from octfl.methods.label_check.renaming import best_renaming
from octfl.methods.ridge.calibration import initial_matrix
from octfl.methods.ridge.cohort import Cohort
from octfl.methods.ridge.messages import array_of, rows_by_class, sealed
from octfl.methods.ridge.server import next_matrix

_FEWEST_PASSES = 3
_RENAME_AFTER_PASSES = (3, 4)


def _classifier(total: Pass, matrix: np.ndarray, number: int) -> Classifier:
    """The classifier for the class sums in `total`."""
    return Classifier(
        sums=sealed(total.sums),
        class_weights=rows_by_class(total.weights)[:, 0],
        scale=np.ones(len(matrix)),
        renaming=list(range(len(matrix))),
        matrix=matrix,
        number=number,
    )


def _rename(classifier: Classifier, renaming: np.ndarray) -> None:
    classifier.renaming = renaming.tolist()
    classifier.matrix = classifier.matrix[np.ix_(renaming, renaming)]
    if classifier.case_calibration is not None:
        sharpness, by_class = np.split(classifier.case_calibration, [2])
        classifier.case_calibration = np.concatenate([sharpness, by_class[renaming]])


def run_passes(cohort: Cohort, beginning: Beginning, label_weights: np.ndarray) -> Classifier:
    """Return the last classifier. The passes end early if every site's labels stand.

    Args:
        label_weights: Shape (C,). Each label's weight at all sites. Where some sites count less in the first
            classifier, its classes are scaled back up to these.
    """
    total = cohort.sum(client.sum_labels, beginning).total
    classifier = _classifier(total, initial_matrix(len(label_weights)), 0)
    classifier.scale = (label_weights + 1e-9) / (classifier.class_weights + 1e-9)
    for number in range(client.PASSES):
        total = cohort.sum(client.fit_noise_models, classifier).total
        previous = classifier
        classifier = _classifier(total, next_matrix(previous.matrix, total.derivatives), number + 1)
        classifier.case_calibration = next_calibration(previous.case_calibration, total.case_derivatives)
        if not total.unsettled and classifier.number >= _FEWEST_PASSES:
            break
        if number in _RENAME_AFTER_PASSES:
            _rename(classifier, best_renaming(array_of(total.votes)))
    return classifier
