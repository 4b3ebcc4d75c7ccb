"""A reply's summed fields as one vector, whose layout follows from the reply's declaration alone."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from math import prod
from types import NoneType, UnionType
from typing import Any, Generic, NamedTuple, Union, get_args, get_origin

import numpy as np
from pydantic import create_model

from octfl.federation.privacy.gate import Gate, Undeclared
from octfl.federation.protocol.records import Record, RecordT
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.protocol.statistics import MODEL, Aggregate, CountTable, PerSite, WholeScatter

_Visit = Callable[[tuple[int, ...], Any, float], np.ndarray]
"""It is called with each array's shape, its value or None, and its factor. The record is rebuilt from its results."""

ForSites = "summed for the sites alone"
"""An annotation for a field whose sums by class the coordinator only passes on. Under masks they are `Sealed`."""


class Times:
    """An annotation for a field that is multiplied by another field of its record before it is summed."""

    def __init__(self, field: str) -> None:
        self.field = field


class _Walk(NamedTuple):
    """What a pass over a reply does with each array, and then with the matrix of each sealed field."""

    visit: _Visit
    seal: Callable[[np.ndarray], object] = lambda matrix: None


def summed_fields(kind: type[Record]) -> list[str]:
    """The names of the fields of a reply that are not `PerSite`."""
    return [name for name, info in kind.model_fields.items() if PerSite not in info.metadata]


@cache
def clear_part(kind: type[Record]) -> type[Record]:
    """A record of just the `PerSite` fields of a reply."""
    summed = summed_fields(kind)
    fields: dict[str, Any] = {n: (i.rebuild_annotation(), ...) for n, i in kind.model_fields.items() if n not in summed}
    return create_model(kind.__name__, __base__=Record, **fields)


class Layout(Generic[RecordT]):
    """Where each summed field of a kind of reply lies in a vector. What a site withholds or lacks counts as zeros.

    Attributes:
        sealed: For each sum by class that is `masked` and `ForSites`, the place of all its rows but the last.
    """

    def __init__(self, kind: type[RecordT], gate: Gate, items: int, *, masked: bool = False) -> None:
        self._kind, self._gate, self._items, self._masked = kind, gate, items, masked
        self.size = 0
        self.sealed: list[slice] = []

        def measure(shape: tuple[int, ...], value: None, factor: float) -> np.ndarray:
            self.size += prod(shape)
            return np.broadcast_to(0.0, shape)

        def note_place(matrix: np.ndarray) -> None:
            self.sealed.append(slice(self.size - matrix.size, self.size - matrix.shape[1]))

        self._record(kind, [], None, _Walk(measure, note_place), 1)

    def flatten(self, reply: RecordT, spare: int = 0) -> np.ndarray:
        """The vector of a reply that has passed the gate, in float64, followed by `spare` zeros."""
        vector, at = np.zeros(self.size + spare), 0

        def put(shape: tuple[int, ...], value: Any, factor: float) -> np.ndarray:
            nonlocal at
            part, at = vector[at : at + prod(shape)].reshape(shape), at + prod(shape)
            if value is not None:
                np.multiply(value, factor, out=part, dtype=np.float64)
            return np.broadcast_to(0.0, shape)

        self._record(self._kind, [], reply, _Walk(put), 1)
        return vector

    def unflatten(self, vector: np.ndarray, sealed: Iterable[object] = ()) -> RecordT:
        """The reply that a vector stands for. It has every class and every optional field, and no `PerSite` one.

        Args:
            sealed: What is to stand for each sealed field.
        """
        at, stand_ins = 0, iter(sealed)

        def take(shape: tuple[int, ...], value: None, factor: float) -> np.ndarray:
            nonlocal at
            at += prod(shape)
            return vector[at - prod(shape) : at].reshape(shape)

        return self._record(self._kind, [], None, _Walk(take, lambda matrix: next(stand_ins)), 1)

    def add(self, replies: Iterable[RecordT]) -> RecordT:
        """The sum of replies that came in the clear."""
        return self.unflatten(sum(map(self.flatten, replies), np.zeros(self.size)))

    def _record(self, kind: type[Any], inherited: list[Any], value: Any, walk: _Walk, factor: float) -> Any:
        fields = {}
        for name in summed_fields(kind):
            info, own = kind.model_fields[name], factor
            for times in (item for item in info.metadata if isinstance(item, Times) and value):
                own *= getattr(value, times.field)
            part = getattr(value, name) if value else None
            fields[name] = self._value(name, info.annotation, [*info.metadata, *inherited], part, walk, own)
        return kind.model_construct(**fields)

    def _value(self, name: str, kind: Any, declared: list[Any], value: Any, walk: _Walk, factor: float) -> Any:
        visit = walk.visit
        if get_origin(kind) in (Union, UnionType):
            kind = next(option for option in get_args(kind) if option is not NoneType)
        if kind in (bool, int, float):
            number = float(visit((), value, factor))
            return number if kind is float else round(number)
        if MODEL in declared:
            return {key: visit(shape, (value or {}).get(key), factor) for key, shape in self._gate.model.items()}
        if kind in (np.ndarray, Aggregate, CountTable, Scatter, WholeScatter):
            return _statistic(kind, self._gate.shape(declared, name), value, visit, factor)
        if get_origin(kind) is dict:
            parts: Mapping[int, Any] = value or {}
            classes = range(self._gate.dimensions["classes"])
            if ForSites in declared and self._masked:
                nothing = np.zeros(self._gate.shape(declared, name))
                matrix = np.column_stack([parts[c].values if c in parts else nothing for c in classes])
                return walk.seal(visit(matrix.shape, matrix, factor))
            return {c: self._value(name, get_args(kind)[1], declared, parts.get(c), walk, factor) for c in classes}
        if get_origin(kind) is list:
            if value is not None and len(value) != self._items:
                raise Undeclared(f"'{name}' does not have {self._items} items")
            return [
                self._value(name, get_args(kind)[0], declared, v, walk, factor) for v in value or [None] * self._items
            ]
        if isinstance(kind, type) and issubclass(kind, Record):
            return self._record(kind, declared, value, walk, factor)
        raise Undeclared(f"'{name}' cannot be summed")


def _statistic(kind: Any, shape: tuple[int, ...], value: Any, visit: _Visit, factor: float) -> Any:
    if kind is np.ndarray:
        return visit(shape, value, factor)
    if kind is CountTable:
        return CountTable(rows=visit(shape, value and value.rows, factor))
    count = float(visit((), value and value.count, 1))
    if kind is Aggregate:
        return Aggregate(count=count, values=visit(shape, value and value.values, factor))
    triangle = visit((shape[0] * (shape[0] + 1) // 2,), value and value.whole().triangle, factor)
    return WholeScatter(count=count, triangle=triangle)
