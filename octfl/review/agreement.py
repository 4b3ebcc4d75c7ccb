"""How often reviewers agree with the method, estimated from a random sample of its changes of class."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from octfl.reporting.wilson import wilson

SAMPLE_SIZE = 100


@dataclass(frozen=True)
class Agreement:
    """The reviewers' agreement with the method on the random sample.

    Of the sample's `size` scans, the first `reviewed` are decided, and `graded` of those were not excluded.
    """

    population: int
    size: int
    reviewed: int
    graded: int
    agreed: int
    interval: tuple[float, float] | None


def estimate(outcomes: Sequence[str | None], population: int) -> Agreement:
    """Estimate from the sample's outcomes, in the order drawn.

    Only those before the first undecided scan count. Otherwise skipping the hard scans, or working down the
    queue by confidence, would bias the estimate.
    """
    reviewed = list(takewhile(bool, outcomes))
    graded, agreed = len(reviewed) - reviewed.count("excluded"), reviewed.count("accepted")
    interval = None
    if graded:
        interval = (agreed / graded,) * 2 if len(reviewed) == population else wilson(agreed / graded, graded)
    return Agreement(population, len(outcomes), len(reviewed), graded, agreed, interval)
