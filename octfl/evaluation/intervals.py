"""Estimates with 95% intervals that allow for one patient's scans being alike, from sums that add up over sites.

A measure's variance is estimated from sums over patients: for a share as by Rao and Scott (1992), and for AUC as by
Obuchowski (1997). It is the variance that resampling the patients would give, without the noise of the resampling. It
gives the number of independent scans that would be as informative, and so a Wilson interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from octfl.evaluation.scores import Estimate
from octfl.evaluation.wilson import Z, wilson

MOMENTS = 4 + 4 * 4 + 3
"""The length of a measure's `moments`."""
_ROUNDING = 1e-6
"""A sum of squares below this is zero, but for the rounding of a masked sum."""


@dataclass(frozen=True)
class Terms:
    """A measure, as the mean of `values` over the cases in the mask `among`. Arrays are (K,).

    Attributes:
        against: For AUC, the negative cases. The mean of their values is the same, and adds to the variance.
    """

    values: np.ndarray
    among: np.ndarray
    against: np.ndarray | None = None

    def minus(self, other: "Terms") -> "Terms":
        """The paired difference from the same measure of another model, on the same cases."""
        return Terms(self.values.astype(float) - other.values, self.among, self.against)


def moments(terms: Terms, patients: np.ndarray) -> np.ndarray:
    """All that a measure and its variance follow from. The moments of different patients add up.

    Each patient has four totals: of the values and of the cases `among`, and the same `against`. The result holds
    their sums, the sums of their products, and the numbers of patients among, against and in either.

    Args:
        patients: Shape (K,). Each case's patient, numbered from 0.
    """
    against = np.zeros_like(terms.among) if terms.against is None else terms.against
    by_case = (terms.values * terms.among, terms.among, terms.values * against, against)
    totals = np.column_stack([np.bincount(patients, column) for column in by_case])
    present = totals[:, [1, 3]] > 0
    patient_counts = [*present.sum(axis=0), present.any(axis=1).sum()]
    return np.concatenate([totals.sum(axis=0), (totals.T @ totals).ravel(), patient_counts])


class _Mean(NamedTuple):
    """A measure's value and variance. `fewest` is the number of patients on its smaller side."""

    value: float
    variance: float
    cases: int
    fewest: int


def _mean(summed: np.ndarray) -> _Mean | None:
    total, among, _, against = summed[:4]
    products = summed[4:-3].reshape(4, 4)
    patients_among, patients_against, patients = summed[-3:].round()
    if not among:
        return None
    value = float(total / among)
    weight_against = among / against if against else 0
    gradient = np.array([1, -value, weight_against, -value * weight_against])
    squares = gradient @ products @ gradient
    fewest = int(min(patients_among, patients_against) if against else patients_among)
    variance = 0.0
    if fewest >= 2 and squares > _ROUNDING:
        variance = squares / among**2 * patients / (patients - 1)
        variance *= (stdtrit(fewest - 1, 0.975) / Z) ** 2  # for its being estimated, after Korn and Graubard (1998)
    return _Mean(value, variance, round(among + against), fewest)


def cases_in(summed: np.ndarray) -> int:
    """The number of cases that a measure is the mean of."""
    return round(summed[1])


def patients_behind(summed: np.ndarray) -> int:
    """The number of patients whose cases those are."""
    return round(summed[-1])


def estimate(summed: np.ndarray) -> Estimate | None:
    """Estimate a mean of values from 0 to 1, from its `moments`. None if it has no cases."""
    mean = _mean(summed)
    if mean is None:
        return None
    value = min(max(mean.value, 0), 1)
    if mean.fewest < 2:
        return Estimate(value=value, low=None, high=None)
    effective_size = min(value * (1 - value) / mean.variance, mean.cases) if mean.variance else mean.fewest
    low, high = wilson(value, effective_size)
    return Estimate(value=value, low=low, high=high)


def difference(summed: np.ndarray) -> Estimate | None:
    """Estimate a paired difference, from its `moments`. It has no interval where all patients differ alike."""
    mean = _mean(summed)
    if mean is None:
        return None
    if not mean.variance:
        return Estimate(value=mean.value, low=None, high=None)
    margin = Z * mean.variance**0.5
    return Estimate(value=mean.value, low=max(mean.value - margin, -1), high=min(mean.value + margin, 1))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Average independent shares, combining their intervals by variance recovery (MOVER).

    A share without an interval may lie anywhere from 0 to 1.
    """
    values = np.array([estimate.value for estimate in estimates])
    mean = float(values.mean())
    if all(estimate.low is None for estimate in estimates):
        return Estimate(value=mean, low=None, high=None)
    ends = np.array([(0, 1) if e.low is None else (e.low, e.high) for e in estimates])
    below, above = np.linalg.norm(ends - values[:, None], axis=0) / len(values)
    return Estimate(value=mean, low=max(mean - below, 0), high=min(mean + above, 1))
