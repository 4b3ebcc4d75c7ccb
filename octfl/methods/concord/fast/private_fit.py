"""The maths of a private run: logistic regression by noisy gradient descent, on frozen features z.

The inputs are x = (z less its part along the mean direction) / their typical length, and then `BIAS`. That is linear in
z, so the model is a `RidgeHead` like any other. N scans, D features, C classes.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from octfl.federation.privacy.sums import patient_sum
from octfl.methods.common.vectors import one_hot

STEPS = 30
SHARES = {"patients": 0.02, "direction": 0.06, "lengths": 0.02, "gradient": 0.9 / STEPS}
"""Each release's share of the budget."""
BINS, _BINS_PER_OCTAVE = 96, 3
BIAS = 0.3
_FULL_FROM = 0.25
"""A patient's gradient counts in full from this length. Else most would be far shorter than the noise allows."""
_MOMENTUM, _RATE, _HIGHEST_RATE = 0.8, 0.27, 20
_UNSURE_BELOW, _UNFAMILIAR_FROM = 0.7, 1.4


def patient_count(patients: np.ndarray) -> np.ndarray:
    """Shape (1,). The number of patients."""
    return np.array([float(len(np.unique(patients)))])


def direction_sum(patients: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Shape (D,). The sum of the directions of the patients' mean features."""
    return patient_sum(patients, np.ones((len(patients), 1)), features.astype(np.float32), floor=1e-12)[0]


def inputs(features: np.ndarray, direction: np.ndarray, length: float) -> np.ndarray:
    """Shape (N, D + 1), float32. `direction` has length 1."""
    x = np.full((len(features), len(direction) + 1), BIAS, dtype=np.float32)
    x[:, :-1], along = features, np.append(direction, 0).astype(np.float32)
    for part in np.array_split(x, len(x) // 4096 + 1):
        part -= np.outer(part @ along, along)
    x[:, :-1] /= np.float32(length)
    return x


def length_histogram(patients: np.ndarray, features: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Shape (BINS,). The lengths of the features without their part along `direction`, in bins of equal ratio."""
    centred = inputs(features, direction, 1)[:, :-1]
    edges = 2 ** ((np.arange(BINS - 1) + 0.5 - BINS / 2) / _BINS_PER_OCTAVE)
    bins = np.searchsorted(edges, np.sqrt(np.einsum("ij,ij->i", centred, centred)))
    return patient_sum(patients, np.ones((len(patients), 1)), one_hot(bins, BINS))[0]


def typical_length(histogram: np.ndarray) -> float:
    """The centre of a noisy `length_histogram`'s fullest five bins."""
    first = int(np.convolve(histogram, np.ones(5), "valid").argmax())
    centre = np.average(np.arange(first, first + 5), weights=histogram[first : first + 5].clip(1e-9))
    return float(2 ** ((centre - BINS / 2) / _BINS_PER_OCTAVE))


def probabilities(x: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Shape (N, C), for `coefficients` of shape (C, D + 1)."""
    return softmax(x @ coefficients.T.astype(x.dtype), axis=1)


def gradient_sum(patients: np.ndarray, x: np.ndarray, labels: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Shape (C, D + 1). The sum of the patients' gradients of cross entropy, each scaled to a length of at most 1."""
    errors = probabilities(x, coefficients) - one_hot(labels, len(coefficients))
    return patient_sum(patients, errors, x, floor=_FULL_FROM)


def descend(
    gradient: Callable[[int, np.ndarray], np.ndarray], shape: tuple[int, int], patients: float, sigma: float
) -> np.ndarray:
    """The coefficients after `STEPS` steps with momentum. The more the patients outweigh the noise, the longer each is.

    Args:
        gradient: Gives the noisy `gradient_sum` of all sites, from the step's number and the coefficients.
        sigma: The noise of the run as a whole, as it is in those sums.
    """
    rate = min(_RATE * (patients / sigma) ** 0.5, _HIGHEST_RATE)
    coefficients, velocity = np.zeros(shape), np.zeros(shape)
    for number in range(STEPS):
        found = gradient(number, coefficients)
        velocity = _MOMENTUM * velocity + (found - found.mean(axis=0)) / patients  # that mean is noise alone
        coefficients = coefficients - rate * velocity
    return coefficients


def head_tensors(direction: np.ndarray, length: float, coefficients: np.ndarray) -> dict[str, np.ndarray]:
    """The `RidgeHead` that gives the same logits. Its two thresholds are fixed, and so spend nothing."""
    along = np.append(direction, 0)
    centring = np.diag(np.append(np.ones(len(direction)), 0)) - np.outer(along, along)
    tensors = {
        "scale": np.append(np.full(len(direction), 1 / length), BIAS),
        "shift": np.zeros(len(along)),
        "coefficients": coefficients - np.outer(coefficients @ along, along),
        "inverse": centring,
        "unfamiliar_above": [_UNFAMILIAR_FROM**2],
        "unsure_below": [_UNSURE_BELOW],
    }
    return {name: np.ascontiguousarray(values, dtype=np.float32) for name, values in tensors.items()}
