"""A sum over patients that any one of them, with any number of scans, moves by a length of at most 1."""

import numpy as np
from scipy.sparse import csr_array

_ROWS_AT_ONCE = 4096


def patient_sum(patients: np.ndarray, left: np.ndarray, right: np.ndarray, floor: float = 1) -> np.ndarray:
    """Shape (A, B). Σ G / max(‖G‖, `floor`), where G is the mean of left·rightᵀ over one patient's scans.

    A patient whose G is not finite adds nothing.

    Args:
        patients: Shape (N,). Equal for the scans of one patient.
        left: Shape (N, A).
        right: Shape (N, B).
    """
    _, numbers, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    scans, width = left.shape
    # A sparse matrix with `width` rows for each patient, whose product with `right` stacks the patients' G.
    rows = (numbers[:, None] * width + np.arange(width)).ravel()
    columns = np.arange(scans).repeat(width)
    weights = (left / sizes[numbers, None]).astype(right.dtype).ravel()
    averaging = csr_array((weights, (rows, columns)), shape=(len(sizes) * width, scans))

    total = np.zeros(width * right.shape[1])
    rows_at_once = width * max(_ROWS_AT_ONCE // width, 1)
    for start in range(0, averaging.shape[0], rows_at_once):
        terms = (averaging[start : start + rows_at_once] @ right).reshape(-1, len(total)).astype(np.float64)
        lengths = np.sqrt(np.einsum("ij,ij->i", terms, terms))
        terms[~np.isfinite(lengths)] = 0
        total += 1 / np.fmax(lengths, floor) @ terms
    return total.reshape(width, -1)
