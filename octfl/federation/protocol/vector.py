"""A reply's summed fields as one vector, whose layout follows from the reply's declaration alone."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from types import NoneType, UnionType
from typing import Any, Generic, Union, get_args, get_origin

import numpy as np
from pydantic import create_model

from octfl.federation.privacy.gate import Gate, Undeclared
from octfl.federation.protocol.records import Record, RecordT
from octfl.federation.protocol.statistics import MODEL, Aggregate, CountTable, ForSites, PerSite, Times, WholeScatter

Visit = Callable[["Slot", Any, float], Any]
"""Called with each array's slot, its value or None, and its factor. The record is rebuilt from what it returns."""


@dataclass(frozen=True)
class Slot:
    """The place of one array in the vector. A `sealed` one belongs to a field that is `ForSites`."""

    start: int
    shape: tuple[int, ...]
    sealed: bool

    @property
    def place(self) -> slice:
        """The array's part of the vector."""
        return slice(self.start, self.start + prod(self.shape))


def summed_fields(kind: type[Record]) -> list[str]:
    """The names of the fields of a reply that are not `PerSite`."""
    return [name for name, info in kind.model_fields.items() if PerSite not in info.metadata]


@cache
def clear_part(kind: type[Record]) -> type[Record]:
    """A record of just the `PerSite` fields of a reply."""
    clear = {name: info for name, info in kind.model_fields.items() if PerSite in info.metadata}
    fields: dict[str, Any] = {name: (info.rebuild_annotation(), ...) for name, info in clear.items()}
    return create_model(kind.__name__, __base__=Record, **fields)


class Layout(Generic[RecordT]):
    """Where each summed field of a kind of reply lies in a vector. What a site withholds or lacks counts as zeros.

    Attributes:
        size: The vector's length.
        sealed: The slots of the fields that are `ForSites`.
    """

    def __init__(self, kind: type[RecordT], gate: Gate, items: int) -> None:
        """`items` is the length of each list in the reply."""
        self._kind = kind
        self._gate = gate
        self._items = items
        slots: list[Slot] = []

        def note(slot: Slot, value: None, factor: float) -> np.ndarray:
            slots.append(slot)
            return np.broadcast_to(0.0, slot.shape)

        self._walk(None, note)
        self.size = slots[-1].place.stop if slots else 0
        self.sealed = [slot for slot in slots if slot.sealed]

    def flatten(self, reply: RecordT, spare: int = 0) -> np.ndarray:
        """The vector of a reply that has passed the gate, in float64, followed by `spare` zeros."""
        vector = np.zeros(self.size + spare)

        def put(slot: Slot, value: Any, factor: float) -> np.ndarray:
            part = vector[slot.place].reshape(slot.shape)
            if value is not None:
                np.multiply(value, factor, out=part, dtype=np.float64)
            return part

        self._walk(reply, put)
        return vector

    def unflatten(self, vector: np.ndarray, sealed: Mapping[Slot, object] | None = None) -> RecordT:
        """The reply that a vector stands for. It has every class and every optional field, and no `PerSite` one.

        Args:
            sealed: What is to stand for each field that is `ForSites`.
        """

        def take(slot: Slot, value: None, factor: float) -> object:
            return sealed[slot] if sealed and slot.sealed else vector[slot.place].reshape(slot.shape)

        return self._walk(None, take)

    def add(self, replies: Iterable[RecordT]) -> RecordT:
        """The sum of replies that came in the clear."""
        return self.unflatten(sum(map(self.flatten, replies), np.zeros(self.size)))

    def _walk(self, reply: RecordT | None, visit: Visit) -> RecordT:
        return _Walk(self._gate, self._items, visit).record(self._kind, [], reply, 1)


class _Walk:
    """One pass over a reply's declaration, which visits its arrays in the order of the vector."""

    def __init__(self, gate: Gate, items: int, visit: Visit) -> None:
        self._gate = gate
        self._items = items
        self._visit = visit
        self._position = 0

    def record(self, kind: type[Any], inherited: list[Any], value: Any, factor: float) -> Any:
        """Visit the summed fields of a record, which may be None, and rebuild it."""
        fields = {}
        for name in summed_fields(kind):
            info = kind.model_fields[name]
            multipliers = [getattr(value, item.field) for item in info.metadata if isinstance(item, Times) and value]
            part = getattr(value, name) if value else None
            declared = [*info.metadata, *inherited]
            fields[name] = self._field(name, info.annotation, declared, part, factor * prod(multipliers))
        return kind.model_construct(**fields)

    def _array(self, shape: tuple[int, ...], value: Any, factor: float, *, sealed: bool = False) -> Any:
        slot = Slot(self._position, shape, sealed)
        self._position = slot.place.stop
        return self._visit(slot, value, factor)

    def _field(self, name: str, kind: Any, declared: list[Any], value: Any, factor: float) -> Any:
        if get_origin(kind) in (Union, UnionType):
            kind = next(option for option in get_args(kind) if option is not NoneType)
        if kind in (bool, int, float):
            number = float(self._array((), value, factor))
            return number if kind is float else round(number)
        if MODEL in declared:
            weights = value or {}
            return {key: self._array(shape, weights.get(key), factor) for key, shape in self._gate.model.items()}
        if ForSites in declared:
            return self._sealed(kind, self._gate.shape(declared, name), value, factor)
        if kind in (np.ndarray, Aggregate, CountTable):
            return self._statistic(kind, self._gate.shape(declared, name), value, factor)
        if get_origin(kind) is dict:
            by_class = value or {}
            classes = range(self._gate.dimensions["classes"])
            return {c: self._field(name, get_args(kind)[1], declared, by_class.get(c), factor) for c in classes}
        if get_origin(kind) is list:
            items = [None] * self._items if value is None else value
            if len(items) != self._items:
                raise Undeclared(f"'{name}' does not have {self._items} items")
            return [self._field(name, get_args(kind)[0], declared, item, factor) for item in items]
        if isinstance(kind, type) and issubclass(kind, Record):
            return self.record(kind, declared, value, factor)
        raise Undeclared(f"'{name}' cannot be summed")

    def _statistic(self, kind: Any, shape: tuple[int, ...], value: Any, factor: float) -> Any:
        if kind is np.ndarray:
            return self._array(shape, value, factor)
        if kind is CountTable:
            return CountTable(rows=self._array(shape, value and value.rows, factor))
        count = float(self._array((), value and value.count, 1))
        return Aggregate(count=count, values=self._array(shape, value and value.values, factor))

    def _sealed(self, kind: Any, shape: tuple[int, ...], value: Any, factor: float) -> Any:
        """Visit a field that is `ForSites` as one array: itself, a scatter's triangle, or a column for each class."""
        if kind is np.ndarray:
            return self._array(shape, value, factor, sealed=True)
        if kind is WholeScatter:
            return self._array((shape[0] * (shape[0] + 1) // 2,), value and value.triangle, factor, sealed=True)
        matrix = np.zeros((*shape, self._gate.dimensions["classes"]))
        for c, aggregate in (value or {}).items():
            matrix[..., c] = aggregate.values
        return self._array(matrix.shape, matrix, factor, sealed=True)
