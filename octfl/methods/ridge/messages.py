"""The requests and replies of a ridge fit, and reading their totals. D counts the features and the constant."""

from typing import Annotated

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.protocol.statistics import Aggregate, PerSite, Shape, SizedRequest, WholeScatter
from octfl.methods.ridge.calibration import hessian_blocks
from octfl.methods.ridge.histograms import BINS

ByClass = dict[int, Aggregate]
"""A statistic for each class that the site may report on."""


class PatientCounts(Record):
    """A site's part of a census. It is empty in a run without masks.

    Attributes:
        in_large_classes: Its patients in each class of which it has enough to report on by itself.
        in_small_classes: Its patients in each of the other classes.
        large_sites: 1 if it has a large class.
        small_sites: If it has none, 1 for each class that it holds.
        min_class_count: The fewest patients that it reports on.
    """

    in_large_classes: Annotated[np.ndarray | None, Shape("classes")] = None
    in_small_classes: Annotated[np.ndarray | None, Shape("classes")] = None
    large_sites: int = 0
    small_sites: Annotated[np.ndarray | None, Shape("classes")] = None
    min_class_count: Annotated[int, PerSite] = 0


class PowerSums(Record):
    """Σ w·z and Σ w·z² of a site's raw features z, each followed by Σ w."""

    sums: Annotated[Aggregate | None, Shape(2, "inputs")] = None


class Standardisation(SizedRequest):
    """The pooled mean and scale of the features: x = (z − mean) / scale."""

    mean: np.ndarray
    scale: np.ndarray


class SecondMoments(Record):
    """A site's share of Σ w·xxᵀ."""

    scatter: Annotated[Scatter | WholeScatter | None, Shape("inputs")] = None


class PooledMoments(Record):
    """Σ w·xxᵀ over all sites, (D, D)."""

    moments: np.ndarray


class Leverage(Record):
    """The histogram of the leverage of a site's scans."""

    histogram: Annotated[Aggregate | None, Shape(BINS)] = None


class ClassSums(Record):
    """A site's share of B = Σ w·x rᵀ, one column for each class."""

    sums: Annotated[ByClass, Shape("inputs")] = {}


class Solution(Record):
    """The class sums B of all sites, (D, C), and the calibration matrix M, (C, C). The logits are x A⁻¹ B M."""

    sums: np.ndarray
    matrix: np.ndarray


class Derivatives(Record):
    """The derivatives of a site's calibration loss in M."""

    gradient: Annotated[Aggregate | None, Shape("classes", "classes")] = None
    hessian: Annotated[Aggregate | None, Shape("classes", "classes", lambda c: c * hessian_blocks(c))] = None


def array_of(field: Aggregate | Scatter | WholeScatter | None) -> np.ndarray:
    """The array in a field of a total. A total has every field, with zeros for what no site reported."""
    assert field
    return field.values if isinstance(field, Aggregate) else field.matrix()


def rows_by_class(field: ByClass) -> np.ndarray:
    """The arrays in a field of a total, stacked with one row for each class."""
    return np.stack([part.values for part in field.values()])
