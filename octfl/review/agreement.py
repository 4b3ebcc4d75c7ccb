"""How often reviewers agree with the method, estimated from a random sample of its changes of class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import NormalDist

SAMPLE_SIZE = 100


@dataclass(frozen=True)
class Agreement:
    """Of the sample's `size` scans, the first `reviewed` are decided, and `graded` of those were not excluded."""

    population: int
    size: int
    reviewed: int
    graded: int
    agreed: int
    interval: tuple[float, float] | None


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% score interval for a proportion."""
    z = NormalDist().inv_cdf(0.975)
    centre, half = successes + z**2 / 2, z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    return max((centre - half) / (trials + z**2), 0), min((centre + half) / (trials + z**2), 1)


def estimate(outcomes: Sequence[str | None], population: int) -> Agreement:
    """Estimate from the sample's outcomes, in the order drawn.

    Only those before the first undecided scan count. Otherwise skipping the hard scans, or working down the
    queue by confidence, would bias the estimate.
    """
    reviewed = list(takewhile(bool, outcomes))
    graded, agreed = len(reviewed) - reviewed.count("excluded"), reviewed.count("accepted")
    interval = None
    if graded:
        interval = (agreed / graded,) * 2 if len(reviewed) == population else wilson(agreed, graded)
    return Agreement(population, len(outcomes), len(reviewed), graded, agreed, interval)
