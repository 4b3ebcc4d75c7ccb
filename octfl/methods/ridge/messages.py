"""The requests and replies of a ridge fit, and reading their totals. D counts the features and the constant."""

from typing import Annotated

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, ForSites, PerSite, Shape, SizedRequest, WholeScatter
from octfl.federation.protocol.sums import Sealed
from octfl.methods.ridge.calibration import hessian_blocks
from octfl.methods.ridge.histograms import BINS

ByClass = dict[int, Aggregate]
"""A statistic for each class that the site may report on."""
Pooled = np.ndarray | Sealed
"""A total that the coordinator only passes on. It is `Sealed` in the request, and an array at the site."""


class PatientCounts(Record):
    """A site's part of a census.

    Attributes:
        in_large_classes: Its patients in each class of which it has enough to report on by itself.
        in_small_classes: Its patients in each of the other classes.
        large_sites: 1 if it has a large class.
        small_sites: If it has none, 1 for each class that it holds.
        min_class_count: The fewest patients that it reports on.
    """

    in_large_classes: Annotated[np.ndarray, Shape("classes")]
    in_small_classes: Annotated[np.ndarray, Shape("classes")]
    large_sites: int
    small_sites: Annotated[np.ndarray, Shape("classes")]
    min_class_count: Annotated[int, PerSite]


class PowerSums(Record):
    """Σ w·z and Σ w·z² of a site's raw features z, each followed by Σ w."""

    sums: Annotated[Aggregate | None, Shape(2, "inputs")] = None


class Standardisation(SizedRequest):
    """The pooled mean and scale of the features: x = (z − mean) / scale."""

    mean: np.ndarray
    scale: np.ndarray


class SecondMoments(Record):
    """A site's share of Σ w·xxᵀ."""

    scatter: Annotated[WholeScatter | None, Shape("inputs"), ForSites] = None


class PooledMoments(Record):
    """The lower triangle of Σ w·xxᵀ over all sites."""

    triangle: Pooled


class Distances(Record):
    """Histograms of how far a site's scans lie from the others.

    Attributes:
        leverage: Of their leverage.
        lengths: Of the mean square of their standardised features.
    """

    leverage: Annotated[Aggregate | None, Shape(BINS)] = None
    lengths: Annotated[Aggregate | None, Shape(BINS)] = None


class ClassSums(Record):
    """A site's share of B = Σ w·x rᵀ, one column for each class, and of each class's weight Σ w·r."""

    sums: Annotated[ByClass, Shape("inputs"), ForSites] = {}
    weights: Annotated[ByClass, Shape(1)] = {}


class Solution(Record):
    """The class sums B of all sites, (D, C), and the calibration matrix M, (C, C). The logits are x A⁻¹ B M.

    Attributes:
        parts: What B is the sum of: one part for each set of scans that was added to the fit.
        reported: Shape (C,). Whether each class has any weight in B.
    """

    parts: list[Pooled]
    reported: np.ndarray
    matrix: np.ndarray

    def sums(self) -> np.ndarray:
        """At a site, B."""
        return opened(*self.parts)


class FinishedFit(SizedRequest):
    """All that a fit's coefficients follow from. `moments` are the triangles that add up to Σ w·xxᵀ."""

    moments: list[Pooled]
    solution: Solution


class Coefficients(Record):
    """A⁻¹ B M, (D, C). It follows from the totals alone, so any one site can work it out."""

    values: Annotated[Aggregate, Shape("inputs", "classes"), PerSite]


class Derivatives(Record):
    """The derivatives of a site's calibration loss in M."""

    gradient: Annotated[Aggregate | None, Shape("classes", "classes")] = None
    hessian: Annotated[Aggregate | None, Shape("classes", "classes", lambda c: c * hessian_blocks(c))] = None


def array_of(field: Aggregate | None) -> np.ndarray:
    """The array in a field of a total. A total has every field, with zeros for what no site reported."""
    assert field
    return field.values


def sealed(field: object) -> Sealed:
    """At the coordinator, the total of a field that is `ForSites`."""
    assert isinstance(field, Sealed)
    return field


def opened(*parts: Pooled) -> np.ndarray:
    """At a site, the sum of some totals that the coordinator has passed on."""
    return np.sum(np.array(parts), axis=0)


def rows_by_class(field: ByClass) -> np.ndarray:
    """The arrays in a field of a total, stacked with one row for each class."""
    return np.stack([part.values for part in field.values()])
