"""Stages and ramps that scale with the number of rounds."""

import math

from octfl.common.errors import InputError


def share_of(rounds: int, share: float, least: int = 1) -> int:
    """The number of rounds that make up `share` of the run, with halves rounded up."""
    return max(least, math.floor(share * rounds + 0.5 + 1e-9))


def gaussian_ramp(progress: float) -> float:
    """A ramp that rises smoothly from nearly 0 to 1 as `progress` goes from 0 to 1."""
    return math.exp(-5 * (1 - min(max(progress, 0), 1)) ** 2)


def require_rounds(rounds: int, least: int, why: str) -> None:
    """Refuse a run too short for every stage of its method."""
    if rounds < least:
        raise InputError(f"'rounds' is {rounds}, but {why}. Set it to at least {least}.")
