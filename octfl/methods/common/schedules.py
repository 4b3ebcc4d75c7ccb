"""Stages and ramps that scale with the number of rounds."""

import math

from octfl.common.errors import InputError


def share_of_rounds(rounds: int, share: float, minimum: int = 1) -> int:
    """The number of rounds that make up `share` of the run, with halves rounded up."""
    return max(minimum, math.floor(share * rounds + 0.5 + 1e-9))


def gaussian_ramp(progress: float) -> float:
    """A ramp that rises smoothly from nearly 0 to 1 as `progress` goes from 0 to 1."""
    clipped = min(max(progress, 0), 1)
    return math.exp(-5 * (1 - clipped) ** 2)


def require_rounds(rounds: int, minimum: int, reason: str) -> None:
    """Raise `InputError` for a run that is too short to reach every stage of its method."""
    if rounds < minimum:
        raise InputError(f"'rounds' is {rounds}, but {reason}. Set it to at least {minimum}.")
