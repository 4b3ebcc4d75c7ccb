"""From a model's answers for scans to one answer for each case, which is what every score counts."""

from dataclasses import dataclass

import numpy as np

from octfl.audit.proposal import NO_LABEL
from octfl.data.cases import members
from octfl.data.records import numbered
from octfl.evaluation.counts import count_table
from octfl.models.volume_rule import LeastHealthySlices, VolumeRule, by_case


@dataclass(frozen=True)
class Answers:
    """A model's answers for K labelled cases. A scan with a label of its own is a case of one.

    Attributes:
        probabilities: Shape (K, C).
        labels: Shape (K,). A label of C or more is a class that the model lacks.
        patients: Shape (K,). Equal for cases that are not independent: those of one patient, and copies.
        persons: Shape (K,). Equal for the cases of one patient id. Without it, `patients` are counted.
        scans: Shape (K,). The number of each case's first scan.
        slices: Shape (K,). Each case's number of slices.
    """

    probabilities: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    persons: np.ndarray | None = None
    scans: np.ndarray | None = None
    slices: np.ndarray | None = None

    def select(self, mask: np.ndarray) -> "Answers":
        """The answers for some of the cases."""
        return Answers(**{name: array[mask] for name, array in vars(self).items() if array is not None})

    @property
    def eyes(self) -> int:
        """The number of cases that are whole volumes or eyes."""
        return 0 if self.slices is None else int((self.slices > 1).sum())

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
    probabilities: np.ndarray,
    labels: np.ndarray,
    cases: np.ndarray,
    patients: np.ndarray,
    rule: VolumeRule | LeastHealthySlices | None,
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
    _, first, slices = np.unique(numbers, return_index=True, return_counts=True)
    combined = by_case(probabilities[labelled], members(numbers), rule)
    scans = labelled[first]
    return Answers(combined[first], labels[scans], patients[scans], scans=scans, slices=slices)
