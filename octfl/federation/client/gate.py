"""The gate: the check of every reply, both as it leaves a site and as it reaches the coordinator.

A reply may hold single numbers, weights of the shapes that its request brought, and arrays wrapped in `Aggregate`,
`Directions` or `CountTable`, each with a declared `Shape` that cannot depend on the number of scans. Anything else
is refused. This is data minimisation. It is no formal privacy guarantee.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from octfl.federation.protocol.records import Record, RecordT

Dimension = int | str | Callable[[int], int]
_MAX_LIST = 8


class Shape:
    """An annotation that declares the shape of a field's arrays, and of those in its records that declare none.

    A name is one of the settings' `dimensions`. A function is called with the number of classes.
    """

    def __init__(self, *dimensions: Dimension) -> None:
        self.dimensions = dimensions


class Aggregate(Record):
    """A sum or mean over `count` scans, or over weighted scans worth that many."""

    count: float
    values: np.ndarray


class Directions(Record):
    """Directions in the features of `count` scans, one to a row, most important first, with a weight each."""

    count: int
    vectors: np.ndarray
    weights: np.ndarray


class CountTable(Record):
    """Counts of scans, with one row per class. A row that is withheld reads as zeros."""

    rows: np.ndarray


_MODEL = "the model's weights"
ModelWeights = Annotated[dict[str, np.ndarray], _MODEL]


class Undeclared(ValueError):
    """The error for a reply that holds something which its declaration does not allow."""


@dataclass(frozen=True)
class Gate:
    """The shapes that a run's replies may have, and a site's smallest reportable number of scans."""

    dimensions: Mapping[str, int]
    model: Mapping[str, tuple[int, ...]]
    min_class_count: int = 0

    @staticmethod
    def after(request: Record, dimensions: Mapping[str, int], min_class_count: int = 0) -> "Gate":
        """The gate for the reply to `request`."""
        shapes = {name: array.shape for name, array in getattr(request, "weights", {}).items()}
        return Gate(dimensions, shapes, min_class_count)

    def release(self, reply: RecordT, inherited: Sequence[Any] = ()) -> RecordT:
        """A copy of `reply` without the statistics that cover too few scans, and within the rank limit."""
        fields = {
            name: self._value(getattr(reply, name), [*info.metadata, *inherited], name)
            for name, info in type(reply).model_fields.items()
        }
        return type(reply).model_validate(fields)

    def _value(self, value: Any, declared: list[Any], name: str) -> Any:
        if value is None or isinstance(value, bool | int | float):
            return value
        if _MODEL in declared:
            if {key: array.shape for key, array in value.items()} != self.model:
                raise Undeclared(f"'{name}' does not have the model's shapes")
            return value
        if isinstance(value, Aggregate | Directions | CountTable):
            return self._statistic(value, self._shape(declared, name), name)
        if isinstance(value, Record):
            return self.release(value, declared)
        if isinstance(value, list) and len(value) <= _MAX_LIST and all(isinstance(v, Record) for v in value):
            return [self._value(item, declared, name) for item in value]
        if isinstance(value, dict) and all(
            k in range(self.dimensions["classes"]) and isinstance(v, Record) for k, v in value.items()
        ):
            by_class = {k: self._value(v, declared, name) for k, v in value.items() if not self._too_few(v)}
            return {k: v for k, v in by_class.items() if v is not None}
        raise Undeclared(f"'{name}' is neither a number, weights nor a declared aggregate")

    def _too_few(self, value: Record) -> bool:
        """Whether a record about one class covers too few scans. It must have a `count`."""
        if not hasattr(value, "count"):
            raise Undeclared(f"{type(value).__name__} is about one class but has no 'count'")
        return bool(value.count < self.min_class_count)

    def _shape(self, declared: list[Any], name: str) -> tuple[int, ...]:
        shape = next((item for item in declared if isinstance(item, Shape)), None)
        if shape is None:
            raise Undeclared(f"'{name}' declares no shape")
        named = self.dimensions
        return tuple(
            named[d] if isinstance(d, str) else d(named["classes"]) if callable(d) else d for d in shape.dimensions
        )

    def _statistic(self, value: Aggregate | Directions | CountTable, shape: tuple[int, ...], name: str) -> Any:
        if isinstance(value, CountTable):
            if value.rows.shape == shape:
                enough = value.rows.sum(axis=1, keepdims=True) >= self.min_class_count
                return CountTable(rows=np.where(enough, value.rows, 0))
        elif isinstance(value, Aggregate):
            if value.values.shape == shape:
                return None if self._too_few(value) else value
        elif value.vectors.shape[1:] == shape and value.weights.shape == value.vectors.shape[:1]:
            most = value.count // 2
            cut = Directions(count=value.count, vectors=value.vectors[:most], weights=value.weights[:most])
            return None if self._too_few(value) else cut
        raise Undeclared(f"'{name}' does not have its declared shape")


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every plain value and array in a dumped record, with its dotted name."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}.{key}" if name else str(key))
    elif value is not None:
        yield name, value


def is_finite(reply: Record) -> bool:
    """Whether every number in a reply is finite."""
    return all(
        np.isfinite(value).all() if isinstance(value, np.ndarray) else math.isfinite(value)
        for _, value in leaves(reply.model_dump())
        if not isinstance(value, str)
    )
