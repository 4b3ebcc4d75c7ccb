"""From ridge scores to probabilities: p = softmax(S·M + b), fitted by Newton's method on sums.

M, (C, C), is shared by all sites, so it learns the confusions that the features have everywhere, and these no longer
count against any one site. b is the shift from all sites' class shares to one site's. The loss is the weighted cross
entropy, with a normal prior.
"""

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax

SHARPNESS = 10.0
"""M is drawn towards this multiple of the identity."""
_PRIOR_PRECISION = 0.5
_LONGEST_STEP = 3.0
_FULL_HESSIAN_UP_TO = 16
PSEUDO_COUNT = 0.5


def first_matrix(classes: int) -> np.ndarray:
    """M before any fit."""
    return SHARPNESS * np.eye(classes)


def hessian_blocks(classes: int) -> int:
    """How many classes each column of M is fitted together with. The whole Hessian has C⁴ entries."""
    return classes if classes <= _FULL_HESSIAN_UP_TO else 1


def _bounded(step: np.ndarray) -> np.ndarray:
    """Newton's step overshoots where the probabilities are saturated, and a line search would cost exchanges."""
    return step / max(1, np.abs(step).max() / _LONGEST_STEP)


def label_shift(targets: np.ndarray, weights: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Shape (C,). b, the log of the site's class shares over the `pooled` ones."""
    counts = weights @ targets + PSEUDO_COUNT
    return np.log(counts / counts.sum() / pooled)


def derivatives(
    scores: np.ndarray, matrix: np.ndarray, biases: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A site's gradient in Mᵀ, (C, C), and its Hessian, (C, C, `hessian_blocks` · C)."""
    p = softmax(scores @ matrix + biases, axis=1)
    classes, weighted = p.shape[1], p * weights[:, None]
    gradient = ((p - targets) * weights[:, None]).T @ scores
    blocks = np.stack([(scores.T * column) @ scores for column in weighted.T])
    if hessian_blocks(classes) == 1:
        return gradient, blocks  # an upper bound, which gives shorter steps
    outer = (p[:, :, None] * scores[:, None, :]).reshape(len(p), -1)
    hessian = block_diag(*blocks) - (outer.T * weights) @ outer
    return gradient, hessian.reshape(classes, classes, -1)


def newton_step(matrix: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """The next M, from the sum of all sites' `derivatives`."""
    size = hessian.shape[2]
    gradient = gradient + _PRIOR_PRECISION * (matrix - first_matrix(len(matrix))).T
    step = np.linalg.solve(
        hessian.reshape(-1, size, size) + _PRIOR_PRECISION * np.eye(size), gradient.reshape(-1, size, 1)
    )
    return matrix - _bounded(step.reshape(matrix.shape).T)
