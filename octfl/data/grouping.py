"""Small operations on collections that keep the order of first appearance."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Collect the items that have the same key."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def distinct(items: Iterable[K]) -> list[K]:
    """List the items without repeats."""
    return list(dict.fromkeys(items))


def first(items: Iterable[T | None]) -> T | None:
    """Return the first item that is neither None nor empty."""
    return next(filter(None, items), None)


def only(items: Collection[T]) -> T | None:
    """Return the item of a collection that has exactly one."""
    return next(iter(items)) if len(items) == 1 else None
