"""Dealing whole patients to a test set and to sites, with a class-wise Dirichlet split."""

import math
from dataclasses import dataclass

import numpy as np

from octfl.common.errors import InputError

TEST = -1
_MIN_SITE_SIZE_RANGE = 5, 30
"""The minimum size of a site is half of an even share of the scans, clipped to this range."""
_MAX_DRAWS = 500
_CLEAN_SCANS_PER_CLASS = 10


def round_half_up(value: float) -> int:
    """Round to the nearest integer, with halves going up even if floating point puts them slightly too low."""
    return math.floor(value + 0.5 + 1e-9)


@dataclass(frozen=True)
class Partition:
    """`place` has each scan's site number, or `TEST`. `noisy` lists the sites that are to get wrong labels."""

    place: np.ndarray
    noisy: list[int]


def _deal(sizes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Give consecutive patients of these `sizes` a part each, so that the parts' shares of scans are near `shares`."""
    middles = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
    return np.searchsorted(np.cumsum(shares)[:-1], middles)


def _top_up(place: np.ndarray, sizes: np.ndarray, sites: int, min_scans: int, rng: np.random.Generator) -> bool:
    """Move patients to sites that the draw left nearly empty. Returns whether every site has `min_scans` scans."""
    held = np.bincount(place[place != TEST], sizes[place != TEST], sites)
    for patient in rng.permutation(np.flatnonzero(place != TEST)):
        if held.min() >= min_scans:
            break
        if held[place[patient]] - sizes[patient] >= min_scans:
            held[place[patient]] -= sizes[patient]
            place[patient] = held.argmin()
            held[place[patient]] += sizes[patient]
    return bool(held.min() >= min_scans)


def partition(
    labels: np.ndarray,
    groups: np.ndarray,
    *,
    sites: int,
    alpha: float,
    noisy_share: float,
    test_share: float,
    rng: np.random.Generator,
) -> Partition:
    """Split scans with classes `labels` so that each of `groups` stays in one place.

    A site gets at least 30 scans, or half of an even share if that is less. The clean sites together get at
    least 10 scans of every class, or a tenth of a rare class.
    """
    counts = np.zeros((groups.max() + 1, labels.max() + 1), dtype=np.int64)
    np.add.at(counts, (groups, labels), 1)
    sizes = counts.sum(axis=1)
    main_class = counts.argmax(axis=1)
    pools = []  # each class's training patients
    for label in np.unique(main_class):
        patients = rng.permutation(np.flatnonzero(main_class == label))
        is_training = _deal(sizes[patients], np.array([1 - test_share, test_share])) == 0
        pools.append(patients[is_training])
    training = counts[np.concatenate(pools)].sum(axis=0)
    min_scans = int(np.clip(training.sum() // (2 * sites), *_MIN_SITE_SIZE_RANGE))
    clean_needed = np.clip(training // 10, 1, _CLEAN_SCANS_PER_CLASS)
    noisy_count = round_half_up(noisy_share * sites)
    if test_share and training.sum() == len(labels):
        raise InputError(f"--test-share {test_share} is too small to hold one patient. Raise it, or use 0.")
    draws = _MAX_DRAWS if training.sum() >= min_scans * sites else 0
    for _ in range(draws):
        place = np.full(len(sizes), TEST)
        for pool in pools:
            place[pool] = _deal(sizes[pool], rng.dirichlet(np.full(sites, alpha)))
        if not _top_up(place, sizes, sites, min_scans, rng):
            continue
        order = rng.permutation(sites)
        clean = counts[np.isin(place, order[noisy_count:])].sum(axis=0)
        if noisy_count == sites or (clean >= clean_needed).all():
            return Partition(place[groups], sorted(order[:noisy_count].tolist()))
    raise InputError(
        f"{len(labels)} scans of {len(sizes)} patients cannot be split so that each of {sites} sites has {min_scans} "
        "scans and the clean sites hold every class. Lower --sites, --test-share or --noisy-share, or raise --alpha."
    )
