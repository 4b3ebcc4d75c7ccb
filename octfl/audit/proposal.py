"""What a method proposes for a site's labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octfl.audit.canonical import huge_as_text

NO_LABEL = -1


@dataclass(frozen=True)
class Doubts:
    """A doubt about every label, from which the site makes its list of suspects. A case's slices share both values.

    Attributes:
        likely: Shape (N,). The likeliest class other than the given label.
        doubt: Shape (N,). The probability that the given label is wrong. NaN keeps a scan off the list.
    """

    likely: np.ndarray
    doubt: np.ndarray

    def fit(self, scans: int, classes: int) -> bool:
        """Tell whether there is a value for each scan, and a class for each doubt."""
        if self.doubt.shape != (scans,) or self.likely.shape != (scans,):
            return False
        likely = self.likely[~np.isnan(self.doubt)]
        return _are_integers(likely, len(likely), range(classes))


@dataclass(frozen=True)
class Proposal:
    """A method's whole present view of a site's labels. It replaces the method's earlier proposal.

    Attributes:
        labels: Shape (N,). The class that each scan should have; `NO_LABEL` withholds its label. Where
            there is nothing to change it is `LabelStore.given`, which also takes back an earlier change.
        reason: Why, in words for a clinician: one reason for all scans, or a sequence of N.
        scores: Each of shape (N,). Logged with every entry, except where NaN or infinite.
        model: The hash of the model that gave the scores.
        suspects: Shape (N,). For a scan that keeps its label but deserves a look, the likelier class;
            elsewhere `NO_LABEL`.
        targets: Shape (N, C). Soft targets, whose top classes must be `labels`. In a case, one slice's is enough.
        binding: False if the method is too unsure for its labels to be applied under any policy.
        drivers: Shape (N,). From a method that judges whole cases: for each scan, the number of the slice that drove
            its case's finding.
        doubts: The site stores them as its list, and adds the first 5% to `suspects`.
    """

    labels: np.ndarray
    reason: str | Sequence[str]
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    model: str | None = None
    suspects: np.ndarray | None = None
    targets: np.ndarray | None = None
    binding: bool = True
    drivers: np.ndarray | None = None
    doubts: Doubts | None = None

    def check(self, cases: np.ndarray, classes: int) -> None:
        """Raise ValueError unless the proposal fits the number of classes, and scans with these case numbers."""
        scans = len(cases)
        if self.drivers is not None and not _are_integers(self.drivers, scans, range(scans)):
            raise ValueError("A proposal's drivers must be a scan's number for each scan.")
        for name, numbers in (("labels", self.labels), ("suspects", self.suspects)):
            if numbers is not None and not _are_integers(numbers, scans, range(NO_LABEL, classes)):
                raise ValueError(f"A proposal's {name} must be a class number or NO_LABEL for each scan.")
        if not isinstance(self.reason, str) and len(self.reason) != scans:
            raise ValueError("A proposal needs one reason, or one for each scan.")
        if any(np.shape(values) != (scans,) for values in self.scores.values()):
            raise ValueError("Each of a proposal's scores needs a value for each scan.")
        if self.doubts is not None and not self.doubts.fit(scans, classes):
            raise ValueError(
                "A proposal's doubts need a value for each scan, and a class number wherever it is no NaN."
            )
        if self.targets is not None:
            if self.targets.shape != (scans, classes) or not np.isfinite(self.targets).all():
                raise ValueError("Soft targets need a finite value for each scan and class.")
            match = soft_targets_match_labels(self.targets.astype(np.float32), self.labels, cases)
            if not match[self.labels != NO_LABEL].all():
                raise ValueError("A soft target's top class must be the proposed label.")

    def evidence(self, row: int) -> dict[str, Any]:
        """Return the reason, scores and model that are logged with the finding for one scan."""
        scores = {name: float(values[row]) for name, values in self.scores.items()}
        return {
            "reason": self.reason if isinstance(self.reason, str) else str(self.reason[row]),
            "scores": {name: huge_as_text(round(score, 6)) for name, score in scores.items() if math.isfinite(score)},
            "model": self.model,
        }


def _are_integers(numbers: np.ndarray, count: int, allowed: range) -> bool:
    if numbers.shape != (count,) or numbers.dtype.kind not in "iu":
        return False
    return bool(((numbers >= allowed.start) & (numbers < allowed.stop)).all())


def top_class(targets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the class of each row's largest entry, shape (N,), with ties going to `labels`."""
    tied = targets[np.arange(len(labels)), labels] >= targets.max(axis=1)
    return np.where(tied & (labels != NO_LABEL), labels, targets.argmax(axis=1))


def soft_targets_match_labels(targets: np.ndarray, labels: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """Tell for each scan, (N,), whether its label is the top class of its own target, or of any in its case."""
    case_and_label = cases * (targets.shape[1] + 1) + labels
    return np.isin(case_and_label, case_and_label[top_class(targets, labels) == labels])
