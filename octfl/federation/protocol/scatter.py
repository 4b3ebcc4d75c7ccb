"""A scatter matrix in the form in which it may leave a site."""

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, Directions

_MAX_RANK = 192


class Scatter(Record):
    """A scatter matrix as its top eigenpairs and the diagonal of the rest. A field of this type declares Shape(D).

    The whole matrix would give away the span of a small site's features.
    """

    top: Directions
    rest: Aggregate

    @staticmethod
    def of(rows: np.ndarray, patients: int) -> "Scatter":
        """The scatter Σ row·rowᵀ, in at most half as many directions as the rows have patients."""
        matrix = np.zeros((rows.shape[1],) * 2)
        for part in np.array_split(rows, len(rows) // 4096 + 1):
            matrix += part.T.astype(np.float64) @ part
        return Scatter.cut(*np.linalg.eigh(matrix), np.diag(matrix), len(rows), patients, _MAX_RANK)

    @staticmethod
    def cut(
        values: np.ndarray, vectors: np.ndarray, diagonal: np.ndarray, count: int, patients: int, most: int
    ) -> "Scatter":
        """The scatter of `count` rows in at most `most` directions, from its eigenpairs as `eigh` gives them."""
        rank = min(most, patients // 2)
        values, vectors = values[::-1][:rank], vectors.T[::-1][:rank]
        return Scatter(
            top=Directions(count=count, vectors=vectors, weights=values, patients=patients),
            rest=Aggregate(count=count, values=diagonal - values @ vectors**2, patients=patients),
        )

    @property
    def count(self) -> int:
        """The number of scans."""
        return self.top.count

    def matrix(self) -> np.ndarray:
        """The approximate scatter matrix, (D, D)."""
        return (self.top.vectors.T * self.top.weights) @ self.top.vectors + np.diag(self.rest.values)
