"""Ridge regression from features to classes, scored as if it had never seen the scan's patient.

N scans, D features, C classes. With A = Σ w·xxᵀ + λI and B = Σ w·x rᵀ over all sites, the classifier is A⁻¹B.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import inv

CONSTANT = 10.0
"""The last feature of every scan. It is large so that the ridge hardly shrinks the intercept."""
RIDGE = 1.0
"""λ for each unit of weight, with the other features standardised."""
_RIDGE_FEATURES = 1536
"""Beyond this many features λ grows with their number, as the trace of the second moments does."""
CHUNK = 4096


def patient_weights(groups: np.ndarray) -> np.ndarray:
    """Shape (N,). 1/√n for each of a patient's n scans, which are too alike to count as n."""
    return np.bincount(groups)[groups] ** -0.5


def power_sums(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shape (2, D + 1). Σ w·z and Σ w·z², each followed by Σ w."""
    sums = np.zeros((2, features.shape[1] + 1))
    for start in range(0, len(features), CHUNK):
        z, w = features[start : start + CHUNK].astype(np.float64), weights[start : start + CHUNK]
        sums += [[*(w @ z), w.sum()], [*(w @ z**2), w.sum()]]
    return sums


def mean_and_scale(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of each feature, from all sites' `power_sums`. A feature that hardly varies is not blown up."""
    if not sums[0, -1]:  # every site withheld its sums
        return np.zeros(sums.shape[1] - 1), np.ones(sums.shape[1] - 1)
    mean, square = sums[:, :-1] / sums[0, -1]
    variance = np.maximum(square - mean**2, 0)
    return mean, np.sqrt(variance + 1e-3 * np.median(variance) + 1e-12)


def standardised(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Shape (N, D + 1), float32, with `CONSTANT` last."""
    x = np.full((len(features), len(mean) + 1), CONSTANT, dtype=np.float32)
    x[:, :-1] = features
    x[:, :-1] -= mean.astype(np.float32)
    x[:, :-1] /= scale.astype(np.float32)
    return x


def second_moments(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shape (D, D). Σ w·xxᵀ."""
    total = np.zeros((x.shape[1],) * 2)
    for part in np.array_split(np.flatnonzero(weights), np.count_nonzero(weights) // CHUNK + 1):
        rows = x[part] * np.sqrt(weights[part, None], dtype=x.dtype)
        total += rows.T @ rows
    return total


def eigenpairs(x: np.ndarray, weights: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the `second_moments` of the scans with a weight, as `eigh` gives them. Few scans give few, and fast."""
    if np.count_nonzero(weights) >= x.shape[1]:
        return np.linalg.eigh(moments)
    rows = x[weights > 0] * np.sqrt(weights[weights > 0, None])
    values, left = np.linalg.eigh(rows @ rows.T)
    return values, rows.T @ left / np.sqrt(np.maximum(values, 1e-9 * values[-1]))


def ridge_inverse(moments: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A⁻¹, from the `second_moments` of standardised features. The ridge conditions A well enough for float32."""
    matrix, ridge = moments.astype(dtype), RIDGE * max((len(moments) - 1) / _RIDGE_FEATURES, 1)
    matrix[np.diag_indices_from(matrix)] += ridge * max(moments[-1, -1] / CONSTANT**2, 1)
    return inv(matrix, overwrite_a=True, check_finite=False, assume_a="pos")


def _patients_by_size(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Arrays of scan numbers, (patients, n), each for some patients who have n scans."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    for size in np.unique(sizes[sizes > 0]):
        rows = order[sizes[groups[order]] == size].reshape(-1, size)
        yield from np.array_split(rows, min(len(rows), rows.size // CHUNK + 1))


class LeavePatientOut:
    """One site's scans under a classifier that they helped to fit.

    For a patient's scans X with weights w, let H = X A⁻¹ Xᵀ diag(w). Refitted without that patient, the classifier
    would give the scores R + (I − H)⁻¹ (X A⁻¹ B − R). The memory that this takes is at most that of the features.

    Attributes:
        x: Shape (N, D). The standardised features.
        inverse: A⁻¹.
        leverage: Shape (N,). x A⁻¹ xᵀ, with A less the scan's patient. It is high for a scan unlike all others.
    """

    def __init__(self, x: np.ndarray, groups: np.ndarray, weights: np.ndarray, moments: np.ndarray) -> None:
        """`moments` are those of all sites, and must hold these scans' exact share."""
        self.x, self.inverse, self.leverage = x, ridge_inverse(moments, x.dtype), np.empty(len(x))
        self._weights = weights
        self._few: list[tuple[np.ndarray, np.ndarray]] = []
        self._many: list[tuple[np.ndarray, np.ndarray]] = []
        for rows in _patients_by_size(groups):
            if rows.shape[1] <= x.shape[1]:
                products = x[rows] @ (x[rows.ravel()] @ self.inverse).reshape(*rows.shape, -1).transpose(0, 2, 1)
                left_out = np.linalg.inv(np.eye(rows.shape[1]) - products * weights[rows][:, None, :])
                self.leverage[rows] = np.einsum("gij,gji->gi", left_out, products)
                self._few.append((rows, left_out.astype(x.dtype)))
                continue
            for own in rows:  # by Woodbury's identity, for a patient with more scans than there are features
                share = second_moments(x, weights * (groups == groups[own[0]]))
                without = np.linalg.inv(np.linalg.inv(self.inverse) - share).astype(x.dtype)
                for part in np.array_split(own, len(own) // CHUNK + 1):
                    self.leverage[part] = np.einsum("nd,nd->n", x[part] @ without, x[part])
                self._many.append((own, without))

    def sums(self, targets: np.ndarray) -> np.ndarray:
        """Shape (D, C). These scans' share of B, for class weights of shape (N, C)."""
        return ((targets.T * self._weights).astype(self.x.dtype) @ self.x).T.astype(np.float64)

    def scores(self, others: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Shape (N, C). `others` is the other sites' share of B, and `targets` are these scans' class weights."""
        x = self.x
        errors = x @ (self.inverse @ (others + self.sums(targets)).astype(x.dtype)) - targets
        for rows, left_out in self._few:
            errors[rows] = left_out @ errors[rows]
        for own, without in self._many:
            weighted = (errors[own].T * self._weights[own]).astype(x.dtype)
            errors[own] += x[own] @ (without @ (weighted @ x[own]).T)
        return targets + errors
