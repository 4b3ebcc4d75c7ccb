"""The arithmetic of a private run: logistic regression by noisy gradient descent, on frozen features z.

The inputs x are z without its component along the mean direction, divided by their typical length, and then `BIAS`.
Each sum here changes by a length of at most 1 when one patient is added or removed. N scans, D features, C classes.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from octfl.federation.privacy.sums import patient_sum
from octfl.methods.common.vectors import one_hot

STEPS = 30
SHARES = {"patients": 0.02, "direction": 0.06, "lengths": 0.02, "gradient": 0.9 / STEPS}
"""Each noised sum's share of the privacy budget."""
BINS = 96
BIAS = 0.3
_BINS_PER_OCTAVE = 3
_BINS_AROUND_THE_MODE = 5
_SCANS_AT_ONCE = 4096
_NORMALISE_GRADIENTS_FROM = 0.25
"""A patient's gradient of this length or more is scaled to length 1. Most would otherwise be lost in the noise."""
_MOMENTUM = 0.8
_RATE = 0.27
_HIGHEST_RATE = 20
_UNSURE_BELOW = 0.7
_UNFAMILIAR_FROM_LENGTH = 1.4


def patient_count(patients: np.ndarray) -> np.ndarray:
    """The number of patients. Shape (1,)."""
    return np.array([float(len(np.unique(patients)))])


def direction_sum(patients: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The sum of the patients' mean features, each scaled to length 1. Shape (D,)."""
    return patient_sum(patients, np.ones((len(patients), 1)), features.astype(np.float32), floor=1e-12)[0]


def inputs(features: np.ndarray, direction: np.ndarray, length: float) -> np.ndarray:
    """The inputs x, (N, D + 1) in float32. `direction` has length 1."""
    x = np.full((len(features), len(direction) + 1), BIAS, dtype=np.float32)
    x[:, :-1] = features
    along = np.append(direction, 0).astype(np.float32)
    for part in np.array_split(x, len(x) // _SCANS_AT_ONCE + 1):
        part -= np.outer(part @ along, along)
    x[:, :-1] /= np.float32(length)
    return x


def length_histogram(patients: np.ndarray, features: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """A logarithmic histogram of the features' lengths without their component along `direction`. Shape (BINS,)."""
    centred = inputs(features, direction, 1)[:, :-1]
    edges = 2 ** ((np.arange(BINS - 1) + 0.5 - BINS / 2) / _BINS_PER_OCTAVE)
    bins = np.searchsorted(edges, np.sqrt(np.einsum("ij,ij->i", centred, centred)))
    return patient_sum(patients, np.ones((len(patients), 1)), one_hot(bins, BINS))[0]


def typical_length(histogram: np.ndarray) -> float:
    """The mode of a noisy `length_histogram`, estimated as the centre of its fullest run of bins."""
    first = int(np.convolve(histogram, np.ones(_BINS_AROUND_THE_MODE), "valid").argmax())
    bins = np.arange(first, first + _BINS_AROUND_THE_MODE)
    centre = np.average(bins, weights=histogram[bins].clip(1e-9))
    return float(2 ** ((centre - BINS / 2) / _BINS_PER_OCTAVE))


def probabilities(x: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """The class probabilities, (N, C), for `coefficients` of shape (C, D + 1)."""
    return softmax(x @ coefficients.T.astype(x.dtype), axis=1)


def gradient_sum(patients: np.ndarray, x: np.ndarray, labels: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """The sum of the patients' gradients of cross entropy, each scaled to a length of at most 1. Shape (C, D + 1)."""
    errors = probabilities(x, coefficients) - one_hot(labels, len(coefficients))
    return patient_sum(patients, errors, x, floor=_NORMALISE_GRADIENTS_FROM)


def descend(
    gradient: Callable[[int, np.ndarray], np.ndarray], shape: tuple[int, int], patients: float, sigma: float
) -> np.ndarray:
    """The coefficients after `STEPS` steps with momentum. The learning rate grows with the signal-to-noise ratio.

    Args:
        gradient: Gives the noisy `gradient_sum` of all sites, from the step's number and the coefficients.
        sigma: The noise multiplier of the run as a whole, in those sums.
    """
    rate = min(_RATE * (patients / sigma) ** 0.5, _HIGHEST_RATE)
    coefficients = np.zeros(shape)
    velocity = np.zeros(shape)
    for number in range(STEPS):
        noisy = gradient(number, coefficients)
        centred = noisy - noisy.mean(axis=0)  # the true gradient sums to 0 over the classes
        velocity = _MOMENTUM * velocity + centred / patients
        coefficients = coefficients - rate * velocity
    return coefficients


def head_tensors(direction: np.ndarray, length: float, coefficients: np.ndarray) -> dict[str, np.ndarray]:
    """The tensors of the `LogisticHead` with the same logits. Its two thresholds are fixed, and so spend no budget."""
    along = np.append(direction, 0)
    tensors = {
        "scale": np.append(np.full(len(direction), 1 / length), BIAS),
        "direction": direction,
        "coefficients": coefficients - np.outer(coefficients @ along, along),
        "unfamiliar_above": [_UNFAMILIAR_FROM_LENGTH**2],
        "unsure_below": [_UNSURE_BELOW],
    }
    return {name: np.ascontiguousarray(values, dtype=np.float32) for name, values in tensors.items()}
