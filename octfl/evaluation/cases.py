"""From a model's answers for scans to one answer for each case, which is what every score counts."""

from dataclasses import dataclass

import numpy as np

from octfl.audit.proposal import NO_LABEL
from octfl.data.cases import members
from octfl.data.records import numbered
from octfl.evaluation.counts import count_table
from octfl.models.volume_rule import VolumeRule, by_case


@dataclass(frozen=True)
class Answers:
    """A model's answers for K labelled cases. A scan with a label of its own is a case of one.

    Attributes:
        probabilities: Shape (K, C).
        labels: Shape (K,). A label of C or more is a class that the model lacks.
        patients: Shape (K,). Equal for cases that are not independent: those of one patient, and copies.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    patients: np.ndarray

    @property
    def predictions(self) -> np.ndarray:
        """Shape (K,). The likeliest class of each case."""
        return self.probabilities.argmax(axis=1)

    @property
    def correct(self) -> np.ndarray:
        """Shape (K,). Whether each prediction is the case's label."""
        return self.predictions == self.labels

    def confusion(self) -> np.ndarray:
        """The confusion matrix, (C, C). The model must know every label."""
        return count_table(self.labels, self.predictions, self.probabilities.shape[1])


def answers_by_case(
    probabilities: np.ndarray, labels: np.ndarray, cases: np.ndarray, patients: np.ndarray, rule: VolumeRule | None
) -> Answers:
    """Combine each case's slices by the model's `rule`. Scans without a label are left out.

    Args:
        probabilities: Shape (N, C), by scan.
        labels: Shape (N,). A slice whose label differs from the rest of its case is scored apart from it.
        cases: Shape (N,). Each scan's case number.
        patients: Shape (N,). Each scan's patient number.
    """
    labelled = np.flatnonzero(labels != NO_LABEL)
    numbers = numbered(list(zip(cases[labelled].tolist(), labels[labelled].tolist(), strict=True)))
    first = np.unique(numbers, return_index=True)[1]
    combined = by_case(probabilities[labelled], members(numbers), rule)
    return Answers(combined[first], labels[labelled[first]], patients[labelled[first]])
