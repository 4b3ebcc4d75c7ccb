"""Small array helpers: normalising, interpolating and one-hot encoding."""

import numpy as np


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector along the last axis to length 1. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def blend(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    """Interpolate `share` of the way from `old` to `new`."""
    return (1 - share) * old + share * new


def one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    """Encode labels as one-hot rows, (N, C). A scan without a label gives zeros."""
    return (labels[:, None] == np.arange(classes)).astype(np.float64)
