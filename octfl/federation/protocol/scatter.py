"""A scatter matrix in the form in which it may leave a site in the clear, for a Mahalanobis head."""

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
        values, vectors = np.linalg.eigh(matrix)
        rank = min(_MAX_RANK, patients // 2)
        values = values[::-1][:rank]
        vectors = vectors.T[::-1][:rank]
        return Scatter(
            top=Directions(count=len(rows), vectors=vectors, weights=values, patients=patients),
            rest=Aggregate(count=len(rows), values=np.diag(matrix) - values @ vectors**2, patients=patients),
        )

    @property
    def count(self) -> int:
        """The number of scans."""
        return self.top.count

    def matrix(self) -> np.ndarray:
        """The approximate scatter matrix, (D, D)."""
        return (self.top.vectors.T * self.top.weights) @ self.top.vectors + np.diag(self.rest.values)
