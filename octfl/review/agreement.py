"""How often reviewers agree with the method and with each other."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile

import numpy as np

from octfl.evaluation.wilson import Z, wilson

SAMPLE_SIZE = 100


@dataclass(frozen=True)
class Agreement:
    """The reviewers' agreement with the method on the random sample of its changes of class.

    Of the sample's `size` scans, the first `reviewed` are decided, and `graded` of those were not ungradable.
    """

    population: int
    size: int
    reviewed: int
    graded: int
    agreed: int
    interval: tuple[float, float] | None


def estimate(outcomes: Sequence[str | None], population: int, counts: Sequence[bool] | None = None) -> Agreement:
    """Estimate the agreement from the sample's outcomes, in the order drawn. `counts` marks the ones to use.

    Only those before the first undecided scan count. Otherwise skipping the hard scans, or working down the
    queue by confidence, would bias the estimate.
    """
    reviewed = list(takewhile(bool, outcomes))
    if counts is not None:
        reviewed = list(compress(reviewed, counts))
    graded = len(reviewed) - reviewed.count("excluded")
    agreed = reviewed.count("accepted")
    if not graded:
        interval = None
    elif len(reviewed) == population:  # no sampling error is left
        interval = agreed / graded, agreed / graded
    else:
        interval = wilson(agreed / graded, graded)
    return Agreement(population, len(outcomes), len(reviewed), graded, agreed, interval)


@dataclass(frozen=True)
class Kappa:
    """Cohen's κ for two raters who `agreed` on so many of `count` items.

    There is no `value` if chance alone would make them agree, and no `interval` if either gave only one answer.
    """

    count: int
    agreed: int
    value: float | None
    interval: tuple[float, float] | None


def cohen_kappa(counts: Mapping[tuple[Hashable, Hashable], int]) -> Kappa:
    """Compute κ from the number of items for each pair of answers, with a 95% interval.

    The interval is the large-sample one of Fleiss, Cohen and Everitt (1969). At perfect agreement, where it would
    have no width, Wilson's interval of the share agreed is put on κ's scale instead.
    """
    answers = dict.fromkeys(answer for pair in counts for answer in pair)
    number = {answer: i for i, answer in enumerate(answers)}
    table = np.zeros((len(number), len(number)))
    for (first, second), count in counts.items():
        table[number[first], number[second]] += count
    n = int(table.sum())
    agreed = int(np.trace(table))
    if len(number) < 2:
        return Kappa(n, agreed, None, None)
    shares = table / n
    rows = shares.sum(axis=1)
    columns = shares.sum(axis=0)
    observed = agreed / n
    chance = float(rows @ columns)
    value = (observed - chance) / (1 - chance)
    if np.count_nonzero(rows) < 2 or np.count_nonzero(columns) < 2:
        return Kappa(n, agreed, value, None)
    influence = np.eye(len(number)) - (1 - value) * (columns[:, None] + rows[None, :])
    centred = influence - (shares * influence).sum()
    variance = float((shares * centred**2).sum()) / (n * (1 - chance) ** 2)
    if variance > 1e-12:
        low, high = value - Z * variance**0.5, value + Z * variance**0.5
    else:
        low, high = ((end - chance) / (1 - chance) for end in wilson(observed, n))
    return Kappa(n, agreed, value, (max(low, -1), min(high, 1)))
