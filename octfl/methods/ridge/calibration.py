"""Matrix scaling, which turns ridge scores S into probabilities: p = softmax(S·M + b).

The matrix M, (C, C), is shared by all sites. It learns the confusions that the features have everywhere, so that these
do not count against any one site. The biases b are a site's own. M minimises the weighted cross entropy under a normal
prior, and is fitted by Newton's method on the sum of the sites' derivatives.
"""

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax

SHARPNESS = 10.0
"""The prior mean of M is this multiple of the identity."""
PSEUDO_COUNT = 0.5
"""Added to each class's count where class shares are estimated."""
_PRIOR_PRECISION = 0.25
_LONGEST_STEP = 3.0
_MOST_CLASSES_FOR_FULL_HESSIAN = 16


def initial_matrix(classes: int) -> np.ndarray:
    """M before any fit, which is also its prior mean."""
    return SHARPNESS * np.eye(classes)


def hessian_blocks(classes: int) -> int:
    """How many columns of M are fitted jointly: all, or one at a time where the Hessian's C⁴ entries are too many."""
    return classes if classes <= _MOST_CLASSES_FOR_FULL_HESSIAN else 1


def label_shift(targets: np.ndarray, weights: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """The biases b that correct for label shift: the log of the site's class shares over the `pooled` ones, (C,)."""
    counts = weights @ targets + PSEUDO_COUNT
    return np.log(counts / counts.sum() / pooled)


def derivatives(
    scores: np.ndarray,
    matrix: np.ndarray,
    biases: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    bias_precision: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of a site's loss in Mᵀ, (C, C), and its Hessian, (C, C, `hessian_blocks` · C).

    Args:
        bias_precision: If the site fits its biases too, the precision of their prior. The Hessian then allows for
            their moving with M.
    """
    probabilities = softmax(scores @ matrix + biases, axis=1)
    scans, classes = probabilities.shape
    weighted = probabilities * weights[:, None]
    gradient = ((probabilities - targets) * weights[:, None]).T @ scores
    blocks = np.stack([(scores.T * column) @ scores for column in weighted.T])
    if hessian_blocks(classes) == 1:
        return gradient, blocks  # an upper bound on the Hessian, which gives shorter steps
    outer = (probabilities[:, :, None] * scores[:, None, :]).reshape(scans, classes**2)
    hessian = block_diag(*blocks) - (outer.T * weights) @ outer
    if bias_precision is not None:
        mixed = block_diag(*(weighted.T @ scores)) - weighted.T @ outer
        in_biases = np.diag(weighted.sum(axis=0) + bias_precision) - weighted.T @ probabilities
        hessian -= mixed.T @ np.linalg.solve(in_biases, mixed)
    return gradient, hessian.reshape(classes, classes, -1)


def newton_step(matrix: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """The next M, from the sum of all sites' `derivatives`.

    The step's length is capped, since it overshoots where probabilities saturate, and a line search costs exchanges.
    """
    size = hessian.shape[2]
    gradient = gradient + _PRIOR_PRECISION * (matrix - initial_matrix(len(matrix))).T
    hessian = hessian.reshape(-1, size, size) + _PRIOR_PRECISION * np.eye(size)
    step = np.linalg.solve(hessian, gradient.reshape(-1, size, 1)).reshape(matrix.shape).T
    return matrix - step / max(1, np.abs(step).max() / _LONGEST_STEP)
