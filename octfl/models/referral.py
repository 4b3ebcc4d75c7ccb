"""Whether a scan or volume should be referred. Exports carry this module, so it needs no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

REFERRAL_KEY = "referral"
"""The rule's key in `model.json`."""
UNTUNED = 0.5
"""The threshold where none could be chosen on data."""


@dataclass(frozen=True)
class Referral:
    """A case is referred if the probabilities of the `referable` classes add up to `threshold` or more.

    Attributes:
        target_sensitivity: The sensitivity that the threshold was chosen for, if it was chosen on data.
    """

    referable: list[str]
    threshold: float
    target_sensitivity: float | None = None

    def scores(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """The probability of any referable class, from probabilities whose last axis runs over `classes`."""
        return probabilities[..., np.isin(classes, self.referable)].sum(axis=-1, dtype=np.float64)

    def refers(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Whether each case is referred."""
        return self.scores(probabilities, classes) >= self.threshold

    def as_record(self) -> dict[str, Any]:
        """The rule as `model.json` stores it."""
        return {REFERRAL_KEY: asdict(self)}

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Referral | None":
        """The rule in a model's record, if it has one. Raises TypeError or ValueError for a damaged one."""
        stored = record.get(REFERRAL_KEY)
        if stored is None:
            return None
        referral = Referral(**stored)
        if not (set() < set(referral.referable) < set(record["classes"]) and 0 <= referral.threshold <= 1):
            raise ValueError(stored)
        return referral
