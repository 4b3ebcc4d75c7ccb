"""Gaussian noise from the operating system's random source. No seed can reproduce it."""

import os

import numpy as np
from scipy.special import ndtri

_GRID = 2.0**-16


def noised(values: np.ndarray, sigma: float) -> np.ndarray:
    """Add independent noise of standard deviation `sigma` to each value.

    The result is rounded to a grid far coarser than a float's, whose last bits could otherwise betray the value.
    """
    bits = np.frombuffer(os.urandom(8 * values.size), np.uint64).reshape(values.shape)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    return np.rint((values + sigma * ndtri(uniform)) / _GRID) * _GRID + 0.0  # the last term turns -0.0 into 0.0
