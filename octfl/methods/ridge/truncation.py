"""Second moments that leave a site without masks: a site with n patients sends at most n/2 principal components."""

import numpy as np

from octfl.federation.protocol.scatter import Scatter

_VOLUME_PADDING = 0.4


def eigenpairs(x: np.ndarray, weights: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenpairs of Σ w·xxᵀ, as `eigh` gives them. With few scans they come from the smaller Gram matrix."""
    if np.count_nonzero(weights) >= x.shape[1]:
        return np.linalg.eigh(moments)
    rows = x[weights > 0] * np.sqrt(weights[weights > 0, None])
    values, left = np.linalg.eigh(rows @ rows.T)
    return values, rows.T @ left / np.sqrt(np.maximum(values, 1e-9 * values[-1]))


def truncated(x: np.ndarray, weights: np.ndarray, moments: np.ndarray, count: int, patients: int, pad: bool) -> Scatter:
    """The leading principal components of `moments`, and the diagonal of the rest.

    Args:
        pad: Raise that diagonal. The many slices of a few volumes have more components than may leave, and the
            diagonal understates the next ones.
    """
    scatter = Scatter.cut(*eigenpairs(x, weights, moments), np.diag(moments), count, patients, len(moments))
    if pad and len(scatter.top.weights):
        scatter.rest.values[:-1] += _VOLUME_PADDING * scatter.top.weights[-1]
    return scatter
