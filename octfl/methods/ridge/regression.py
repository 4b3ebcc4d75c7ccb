"""The linear algebra of ridge regression, and its leave-one-patient-out scores.

N scans, D features, C classes. With A = Σ w·xxᵀ + λI and B = Σ w·x rᵀ over all sites, the coefficients are A⁻¹B.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import inv

CONSTANT = 10.0
"""The last feature of every scan. It is large so that the penalty hardly shrinks the intercept."""
RIDGE = 1.0
"""The penalty λ for each unit of weight, with the other features standardised."""
_RIDGE_FEATURES = 1536
"""Beyond this many features λ grows with their number, as the trace of the second moments does."""
CHUNK = 4096
"""The number of scans that are processed at once, which bounds the memory."""


def patient_weights(groups: np.ndarray) -> np.ndarray:
    """Weigh each of a patient's n scans by 1/√n, since they are too alike to count as n. Shape (N,)."""
    return np.bincount(groups)[groups] ** -0.5


def power_sums(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σ w·z and Σ w·z² of the raw features z, each followed by Σ w. Shape (2, D + 1)."""
    sums = np.zeros((2, features.shape[1] + 1))
    for start in range(0, len(features), CHUNK):
        z = features[start : start + CHUNK].astype(np.float64)
        w = weights[start : start + CHUNK]
        sums[0, :-1] += w @ z
        sums[1, :-1] += w @ z**2
        sums[:, -1] += w.sum()
    return sums


def mean_and_scale(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and standard deviation, from the total of the sites' `power_sums`.

    A small floor on the variance keeps a nearly constant feature from being blown up.
    """
    total_weight = sums[0, -1]
    if not total_weight:  # every site withheld its sums
        features = sums.shape[1] - 1
        return np.zeros(features), np.ones(features)
    mean, mean_square = sums[:, :-1] / total_weight
    variance = np.maximum(mean_square - mean**2, 0)
    return mean, np.sqrt(variance + 1e-3 * np.median(variance) + 1e-12)


def standardised(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """(features − mean) / scale, followed by `CONSTANT`. Shape (N, D + 1), float32."""
    x = np.full((len(features), len(mean) + 1), CONSTANT, dtype=np.float32)
    x[:, :-1] = features
    x[:, :-1] -= mean.astype(np.float32)
    x[:, :-1] /= scale.astype(np.float32)
    return x


def second_moments(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σ w·xxᵀ. Shape (D, D)."""
    total = np.zeros((x.shape[1], x.shape[1]))
    weighted = np.flatnonzero(weights)
    for part in np.array_split(weighted, len(weighted) // CHUNK + 1):
        rows = x[part] * np.sqrt(weights[part, None], dtype=x.dtype)
        total += rows.T @ rows
    return total


def ridge_inverse(moments: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A⁻¹, from the `second_moments` of standardised features. The penalty conditions A well enough for float32."""
    features = len(moments) - 1
    total_weight = moments[-1, -1] / CONSTANT**2
    matrix = moments.astype(dtype)
    matrix[np.diag_indices_from(matrix)] += RIDGE * max(features / _RIDGE_FEATURES, 1) * max(total_weight, 1)
    return inv(matrix, overwrite_a=True, check_finite=False, assume_a="pos")


def leverage(x: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """x A⁻¹ xᵀ for each scan, which is high for a scan unlike those in A. Shape (N,)."""
    return np.einsum("nd,nd->n", x @ inverse, x)


def _patients_by_size(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Batches of patients who have the same number n of scans, each as an array of scan numbers, (patients, n)."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    for size in np.unique(sizes[sizes > 0]):
        rows = order[sizes[groups[order]] == size].reshape(-1, size)
        yield from np.array_split(rows, min(len(rows), rows.size // CHUNK + 1))


class LeavePatientOut:
    """Scores for one site's scans, each as the regression would give it if refitted without the scan's patient.

    For a patient's scans X with weights w and targets R, let H = X A⁻¹ Xᵀ diag(w). The refit's scores are
    R + (I − H)⁻¹ (X A⁻¹ B − R), so no refit is needed. This takes at most as much memory as the features do.

    Attributes:
        x: Shape (N, D). The standardised features.
        inverse: Shape (D, D). A⁻¹.
        leverage: Shape (N,). x A⁻¹ xᵀ, with the scan's patient left out of A.
    """

    def __init__(self, x: np.ndarray, groups: np.ndarray, weights: np.ndarray, moments: np.ndarray) -> None:
        """`moments` are the second moments of all sites, and must hold these scans' exact share."""
        self.x = x
        self.inverse = ridge_inverse(moments, x.dtype)
        self.leverage = np.empty(len(x))
        self._weights = weights
        self._small_patients: list[tuple[np.ndarray, np.ndarray]] = []
        self._large_patients: list[tuple[np.ndarray, np.ndarray]] = []
        for batch in _patients_by_size(groups):
            if batch.shape[1] <= x.shape[1]:
                self._prepare_small_patients(batch)
            else:
                for rows in batch:
                    self._prepare_large_patient(rows)

    def _prepare_small_patients(self, batch: np.ndarray) -> None:
        """Compute (I − H)⁻¹ for a batch of patients who have no more scans than there are features."""
        solved = (self.x[batch.ravel()] @ self.inverse).reshape(*batch.shape, -1)
        products = self.x[batch] @ solved.transpose(0, 2, 1)
        hat = products * self._weights[batch][:, None, :]
        correction = np.linalg.inv(np.eye(batch.shape[1]) - hat)
        self.leverage[batch] = np.einsum("gij,gji->gi", correction, products)
        self._small_patients.append((batch, correction.astype(self.x.dtype)))

    def _prepare_large_patient(self, rows: np.ndarray) -> None:
        """Invert A without a patient who has more scans than there are features. That is smaller than their H."""
        own_weights = np.zeros_like(self._weights)
        own_weights[rows] = self._weights[rows]
        without_patient = np.linalg.inv(self.inverse) - second_moments(self.x, own_weights)
        inverse = np.linalg.inv(without_patient).astype(self.x.dtype)
        for part in np.array_split(rows, len(rows) // CHUNK + 1):
            self.leverage[part] = leverage(self.x[part], inverse)
        self._large_patients.append((rows, inverse))

    def sums(self, targets: np.ndarray) -> np.ndarray:
        """These scans' share of B, (D, C), for targets of shape (N, C)."""
        return ((targets.T * self._weights).astype(self.x.dtype) @ self.x).T.astype(np.float64)

    def scores(self, others: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The left-out scores, (N, C), from the other sites' share of B and these scans' targets."""
        x = self.x
        coefficients = self.inverse @ (others + self.sums(targets)).astype(x.dtype)
        residuals = x @ coefficients - targets
        for batch, correction in self._small_patients:
            residuals[batch] = correction @ residuals[batch]
        for rows, inverse in self._large_patients:  # by Woodbury's identity
            weighted = (residuals[rows].T * self._weights[rows]).astype(x.dtype)
            residuals[rows] += x[rows] @ (inverse @ (weighted @ x[rows]).T)
        return targets + residuals
