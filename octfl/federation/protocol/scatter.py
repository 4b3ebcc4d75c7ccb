"""A scatter matrix in the form in which it may leave a site."""

import numpy as np

from octfl.federation.client.gate import Aggregate, Directions
from octfl.federation.protocol.records import Record

_MAX_RANK = 192


class Scatter(Record):
    """A scatter matrix as its top eigenpairs and the diagonal of the rest. A field of this type declares Shape(D).

    The whole matrix would give away the span of a small site's features.
    """

    top: Directions
    rest: Aggregate

    @staticmethod
    def of(rows: np.ndarray) -> "Scatter":
        """The scatter Σ row·rowᵀ, in at most half as many directions as there are rows."""
        matrix = np.zeros((rows.shape[1],) * 2)
        for part in np.array_split(rows, len(rows) // 4096 + 1):
            matrix += part.T.astype(np.float64) @ part
        values, vectors = np.linalg.eigh(matrix)
        rank = min(_MAX_RANK, len(rows) // 2)
        values, vectors = values[::-1][:rank], vectors.T[::-1][:rank]
        return Scatter(
            top=Directions(count=len(rows), vectors=vectors, weights=values),
            rest=Aggregate(count=len(rows), values=np.diag(matrix) - values @ vectors**2),
        )

    def matrix(self) -> np.ndarray:
        """The approximate scatter matrix, (D, D)."""
        return (self.top.vectors.T * self.top.weights) @ self.top.vectors + np.diag(self.rest.values)
