"""The statistics that a reply may hold, and the annotations that declare their shapes.

The numbers of patients that these records carry are for the site's own gate, and are never sent.
"""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
from pydantic import Field

from octfl.federation.protocol.records import Record

Dimension = int | str | Callable[[int], int]
PerSite = "sent by each site in the clear"
"""An annotation for a field of a reply that is not summed, since the coordinator needs it site by site."""


ForSites = "summed for the sites alone"
"""An annotation for an array, a `WholeScatter`, or `Aggregate`s by class, whose total the coordinator cannot read.

In the total of a `MaskedStep` the field is `Sealed`. The coordinator puts that into a request, and the site's step gets
an array: the scatter's triangle, or the aggregates with one column for each class.
"""


class Times:
    """An annotation for a field that is multiplied by another field of its record before it is summed."""

    def __init__(self, field: str) -> None:
        self.field = field


class Shape:
    """An annotation that declares the shape of a field's arrays, and of those in its records that declare none.

    A name is one of the settings' `dimensions`. A function is called with the number of classes.
    """

    def __init__(self, *dimensions: Dimension) -> None:
        self.dimensions = dimensions


class Aggregate(Record):
    """A sum or mean over `count` scans, or over weighted scans worth that many.

    `patients` is the number of patients with those scans. Without it, the gate assumes the smallest possible number.
    """

    count: float
    values: np.ndarray
    patients: float | None = Field(default=None, exclude=True)


class Directions(Record):
    """Directions in the features of `count` scans, one to a row, most important first, with a weight each."""

    count: int
    vectors: np.ndarray
    weights: np.ndarray
    patients: int | None = Field(default=None, exclude=True)


class CountTable(Record):
    """Counts of scans, with one row per class. A row that is withheld reads as zeros."""

    rows: np.ndarray
    patients: np.ndarray | None = Field(default=None, exclude=True)


class WholeScatter(Record):
    """The lower triangle of a scatter matrix, which leaves only sealed. Its field declares Shape(D) and `ForSites`."""

    count: float
    triangle: np.ndarray
    patients: int | None = Field(default=None, exclude=True)

    @staticmethod
    def of(matrix: np.ndarray, count: float, patients: int) -> "WholeScatter":
        """From the symmetric matrix of `count` scans."""
        return WholeScatter(count=count, triangle=matrix[np.tri(len(matrix), dtype=bool)], patients=patients)


def from_triangle(triangle: np.ndarray) -> np.ndarray:
    """The symmetric matrix, (D, D), that has this lower triangle."""
    lower = np.tri(math.isqrt(2 * len(triangle)), dtype=bool)
    matrix = np.empty(lower.shape)
    matrix[lower] = matrix.T[lower] = triangle
    return matrix


class Census(Record):
    """The numbers of patients over all sites of a masked sum. Each list has an entry for each class.

    Attributes:
        patients: The number whose scans go into the sums.
        pooled: Whether the sites that hold too few to report alone hold enough between them, so that theirs go in too.
    """

    patients: list[int]
    pooled: list[bool]


MODEL = "the model's weights"
ModelWeights = Annotated[dict[str, np.ndarray], MODEL]


class SizedRequest(Record):
    """A request whose reply declares the dimension `"inputs"`. The field names the dimension that it stands for."""

    inputs: str
