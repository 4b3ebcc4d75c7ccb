"""The classes that the check abstains on: those of few patients, and pairs that its features cannot tell apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import ndtr

_FEWEST_PATIENTS = 8
_LEAST_SHARE_WITH_OWN_LABEL = 0.03
_INSEPARABLE_BELOW_AUC = 0.75
_CONFUSED_BELOW_AUC = 0.98


def enough_patients(patients: np.ndarray) -> np.ndarray:
    """Whether each class has enough patients for the classifier to learn it. Shape (C,)."""
    return patients.round() >= _FEWEST_PATIENTS


def class_moments(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each class, Σ w·vvᵀ with v = (1, logits). `weights` are by scan and class. Shape (C, C + 1, C + 1)."""
    rows = np.column_stack([np.ones(len(logits)), logits])
    return np.stack([(rows.T * column) @ rows for column in weights.T])


def pairwise_auc(moments: np.ndarray) -> np.ndarray:
    """The binormal AUC with which the difference of two classes' logits tells them apart. Shape (C, C).

    Args:
        moments: The `class_moments`.
    """
    moments = moments / np.maximum(moments[:, :1, :1], 1e-12)
    means = moments[:, 0, 1:]
    covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None, :]
    variances = np.einsum("cdd->cd", covariances)
    own = np.arange(len(moments))
    # Entry (c, d) is the mean or variance, among the scans of class c, of logit c less logit d.
    margins = means[own, own, None] - means
    margin_variances = variances[own, own, None] + variances - 2 * covariances[own, own]
    return ndtr((margins + margins.T) / np.sqrt(np.maximum(margin_variances + margin_variances.T, 1e-12)))


@dataclass(frozen=True)
class ClassFindings:
    """What the sums over all sites say of the classes.

    Attributes:
        recorded: Shape (C,). Whether enough patients have each label.
        confirmed: Shape (C,). Whether enough patients are also found to be in that class.
        auc: Shape (C, C). The `pairwise_auc`.
    """

    recorded: np.ndarray
    confirmed: np.ndarray
    auc: np.ndarray

    @staticmethod
    def of(
        patients_by_label: np.ndarray, patients_by_class: np.ndarray, moments: np.ndarray, table: np.ndarray
    ) -> "ClassFindings":
        """Assess the classes.

        A class whose scans hardly ever carry its label is not confirmed: a rare class can come to stand for one
        site's scanner. Small sites withhold their rows of `table`, so this is not held against a class that has fewer
        scans in the table than labels missing from it.

        Args:
            patients_by_label: Shape (C,). By recorded label.
            patients_by_class: Shape (C,). By likely true class.
            moments: The `class_moments` of the logits.
            table: Shape (C, C). The scans by recorded label (rows) and true class (columns).
        """
        recorded = enough_patients(patients_by_label)
        scans_in_class = table.sum(axis=0)
        carries_label = np.diag(table) >= _LEAST_SHARE_WITH_OWN_LABEL * scans_in_class
        mostly_withheld = scans_in_class < patients_by_label - table.sum(axis=1)
        confirmed = recorded & enough_patients(patients_by_class) & (carries_label | mostly_withheld)
        return ClassFindings(recorded, confirmed, pairwise_auc(moments))

    def allowed_changes(self) -> np.ndarray:
        """Whether a label may change from the row's class to the column's. Shape (C, C)."""
        inseparable = (self.auc < _INSEPARABLE_BELOW_AUC) & np.outer(self.confirmed, self.confirmed)
        allowed = np.outer(self.recorded, self.confirmed) & ~inseparable
        np.fill_diagonal(allowed, False)
        return allowed

    def any_separable(self) -> bool:
        """Whether the features tell any two confirmed classes apart."""
        return bool(np.triu(self.allowed_changes() & self.confirmed[:, None], 1).any())

    def _pairs(self, names: Sequence[str], lowest_auc: float, below_auc: float) -> str:
        """List the pairs of confirmed classes whose AUC is in that range, the lowest first."""
        pairs = sorted(combinations(np.flatnonzero(self.confirmed).tolist(), 2), key=lambda pair: self.auc[pair])
        return "; ".join(f"{names[c]} and {names[d]}" for c, d in pairs if lowest_auc <= self.auc[c, d] < below_auc)

    def notes(self, names: Sequence[str]) -> list[str]:
        """Sentences for the report."""
        notes = []
        unconfirmed = ", ".join(name for name, confirmed in zip(names, self.confirmed, strict=True) if not confirmed)
        if unconfirmed:
            notes.append(f"Too few patients were found to have {unconfirmed}, so the check changed no label to that.")
        inseparable = self._pairs(names, 0, _INSEPARABLE_BELOW_AUC)
        if inseparable:
            notes.append(
                f"The check cannot tell these classes apart, and changed no label between them: {inseparable}."
            )
        confused = self._pairs(names, _INSEPARABLE_BELOW_AUC, _CONFUSED_BELOW_AUC)
        if confused:
            notes.append(
                f"The check confuses these classes at all sites, so edits between them are less reliable: {confused}."
            )
        return notes
