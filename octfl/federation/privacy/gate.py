"""The gate: the check of every reply, both as it leaves a site and as it reaches the coordinator.

A reply may hold single numbers, weights of the shapes that its request brought, and arrays wrapped in `Aggregate`,
`Directions` or `CountTable`, each with a declared `Shape` that cannot depend on the number of scans. Anything else
is refused. This is data minimisation. It is no formal privacy guarantee.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octfl.federation.protocol.records import Record, RecordT
from octfl.federation.protocol.statistics import (
    MODEL,
    Aggregate,
    Census,
    CountTable,
    Directions,
    ForSites,
    PerSite,
    Shape,
    SizedRequest,
    WholeScatter,
)

MAX_LIST = 8


class Undeclared(ValueError):
    """A reply holds something that its declaration does not allow."""


@dataclass(frozen=True)
class Gate:
    """The shapes that a run's replies may have, and the fewest patients that a site reports on.

    Attributes:
        dimensions: The sizes that a `Shape` may name.
        model: The shape of each of the model's tensors.
        fewest_patients: Gives the fewest patients that some number of scans could show, in a class if one is named.
            Without it, as at the coordinator, each scan counts as a patient.
        masked: Whether the reply is to be masked, but for its `PerSite` fields.
        census: With one, `min_class_count` applies to the masked total, and not to this site's part of it.
    """

    dimensions: Mapping[str, int]
    model: Mapping[str, tuple[int, ...]]
    min_class_count: int = 0
    fewest_patients: Callable[[float, int | None], float] | None = None
    masked: bool = False
    census: Census | None = None

    @staticmethod
    def after(request: Record, dimensions: Mapping[str, int], min_class_count: int = 0, **rules: Any) -> "Gate":
        """The gate for the reply to `request`."""
        if isinstance(request, SizedRequest):
            dimensions = {**dimensions, "inputs": dimensions[request.inputs]}
        shapes = {name: array.shape for name, array in getattr(request, "weights", {}).items()}
        return Gate(dimensions, shapes, min_class_count, **rules)

    def apply(self, reply: RecordT, inherited: Sequence[Any] = (), label: int | None = None) -> RecordT:
        """Check `reply`, and return a copy without the statistics that cover too few patients.

        Args:
            inherited: The annotations of the field that holds `reply`, if it is part of a larger one.
            label: The class that `reply` is about, if any.
        """
        fields = {}
        for name, info in type(reply).model_fields.items():
            gate = replace(self, masked=False, census=None) if PerSite in info.metadata else self
            fields[name] = gate._field(getattr(reply, name), [*info.metadata, *inherited], name, label)
        return type(reply).model_validate(fields)

    def shape(self, declared: list[Any], name: str) -> tuple[int, ...]:
        """The shape that the annotations of the field `name` declare."""
        for annotation in declared:
            if isinstance(annotation, Shape):
                return tuple(map(self._size, annotation.dimensions))
        raise Undeclared(f"'{name}' declares no shape")

    def _size(self, dimension: int | str | Callable[[int], int]) -> int:
        if isinstance(dimension, str):
            return self.dimensions[dimension]
        if callable(dimension):
            return dimension(self.dimensions["classes"])
        return dimension

    def _field(self, value: Any, declared: list[Any], name: str, label: int | None) -> Any:
        if value is None or isinstance(value, bool | int | float):
            return value
        if MODEL in declared:
            if {key: array.shape for key, array in value.items()} != self.model:
                raise Undeclared(f"'{name}' does not have the model's shapes")
            return value
        if isinstance(value, Aggregate | Directions | CountTable):
            return self._statistic(value, self.shape(declared, name), name, label)
        if self.masked and isinstance(value, np.ndarray | WholeScatter):
            return self._masked_only(value, declared, name)
        if isinstance(value, Record):
            return self.apply(value, declared, label)
        if _is_short_list_of_records(value):
            return [self._field(item, declared, name, label) for item in value]
        if self._is_records_by_class(value):
            reportable = {c: record for c, record in value.items() if not self._too_few_patients(record, c)}
            checked = {c: self._field(record, declared, name, c) for c, record in reportable.items()}
            return {c: record for c, record in checked.items() if record is not None}
        raise Undeclared(f"'{name}' is neither a number, weights nor a declared aggregate")

    def _is_records_by_class(self, value: Any) -> bool:
        classes = range(self.dimensions["classes"])
        return isinstance(value, dict) and all(c in classes and isinstance(item, Record) for c, item in value.items())

    def _patients(self, count: float, stated: float | None, label: int | None) -> float:
        """The number of patients that is compared with `min_class_count`."""
        if self.census:
            return max(self.census.patients) if label is None else self.census.patients[label]
        if stated is not None:
            return stated
        return self.fewest_patients(count, label) if self.fewest_patients else count

    def _too_few_patients(self, value: Record, label: int | None) -> bool:
        if not hasattr(value, "count"):
            raise Undeclared(f"{type(value).__name__} is about one class but has no 'count'")
        stated = value.patients if isinstance(value, Aggregate | Directions | WholeScatter) else None
        return bool(self._patients(value.count, stated, label) < self.min_class_count)

    def _masked_only(self, value: np.ndarray | WholeScatter, declared: list[Any], name: str) -> Any:
        """Check what may leave only under masks: the bare counts for a census, and a sealed scatter matrix."""
        shape = self.shape(declared, name)
        if isinstance(value, np.ndarray):
            if value.shape == shape:
                return value
        elif ForSites in declared and value.triangle.shape == (shape[0] * (shape[0] + 1) // 2,):
            return None if self._too_few_patients(value, None) else value
        raise Undeclared(f"'{name}' does not have its declared shape, or is not sealed")

    def _statistic(
        self, value: Aggregate | Directions | CountTable, shape: tuple[int, ...], name: str, label: int | None
    ) -> Any:
        if not _has_shape(value, shape):
            raise Undeclared(f"'{name}' does not have its declared shape")
        if isinstance(value, CountTable):
            return self._without_small_rows(value)
        if self._too_few_patients(value, label):
            return None
        if isinstance(value, Directions):  # a site with n patients sends at most n/2 principal components
            most = int(self._patients(value.count, value.patients, label)) // 2
            return Directions(count=value.count, vectors=value.vectors[:most], weights=value.weights[:most])
        return value

    def _without_small_rows(self, table: CountTable) -> CountTable:
        sizes = table.rows.sum(axis=1)
        stated = [None] * len(sizes) if table.patients is None else table.patients.tolist()
        patients = np.array([self._patients(size, stated[c], c) for c, size in enumerate(sizes.tolist())])
        if not self.census:
            patients = np.minimum(patients, sizes)
        reportable = patients >= self.min_class_count
        return CountTable(rows=np.where(reportable[:, None], table.rows, 0))


def _is_short_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= MAX_LIST and all(isinstance(item, Record) for item in value)


def _has_shape(value: Aggregate | Directions | CountTable, shape: tuple[int, ...]) -> bool:
    if isinstance(value, CountTable):
        return value.rows.shape == shape
    if isinstance(value, Aggregate):
        return value.values.shape == shape
    return value.vectors.shape[1:] == shape and value.weights.shape == value.vectors.shape[:1]


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every plain value and array in a dumped record, with its dotted name."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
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
