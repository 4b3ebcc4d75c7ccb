"""The gate: the check of every reply, both as it leaves a site and as it reaches the coordinator.

A reply may hold single numbers, weights of the shapes that its request brought, and arrays wrapped in `Aggregate`,
`Directions` or `CountTable`, each with a declared `Shape` that cannot depend on the number of scans. Anything else
is refused. This is data minimisation. It is no formal privacy guarantee.

The numbers of patients that these records carry are for the site's own gate, and are never sent.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from octfl.federation.protocol.records import Record, RecordT

Dimension = int | str | Callable[[int], int]
PerSite = "sent by each site in the clear"
"""An annotation for a field of a reply that is not summed, since the coordinator needs it site by site."""
_MAX_LIST = 8


class Shape:
    """An annotation that declares the shape of a field's arrays, and of those in its records that declare none.

    A name is one of the settings' `dimensions`. A function is called with the number of classes.
    """

    def __init__(self, *dimensions: Dimension) -> None:
        self.dimensions = dimensions


class Aggregate(Record):
    """A sum or mean over `count` scans, or over weighted scans worth that many.

    `patients` is the number whom those scans show. Without it, the gate takes the fewest that they could be.
    """

    count: float
    values: np.ndarray
    patients: float | None = Field(default=None, exclude=True)


class Directions(Record):
    """Directions in the features of `count` scans, one to a row, most important first, with a weight each."""

    count: int
    vectors: np.ndarray
    weights: np.ndarray
    patients: int | None = Field(default=None, exclude=True)


class CountTable(Record):
    """Counts of scans, with one row per class. A row that is withheld reads as zeros."""

    rows: np.ndarray
    patients: np.ndarray | None = Field(default=None, exclude=True)


class WholeScatter(Record):
    """The lower triangle of a scatter matrix, uncut. It leaves only under masks. Its field declares Shape(D)."""

    count: float
    triangle: np.ndarray

    @staticmethod
    def of(matrix: np.ndarray, count: float) -> "WholeScatter":
        """From the symmetric matrix of `count` scans."""
        return WholeScatter(count=count, triangle=matrix[np.tri(len(matrix), dtype=bool)])

    def whole(self) -> "WholeScatter":
        """The form in which any scatter is summed."""
        return self

    def matrix(self) -> np.ndarray:
        """The scatter matrix, (D, D)."""
        lower = np.tri(math.isqrt(2 * len(self.triangle)), dtype=bool)
        matrix = np.empty(lower.shape)
        matrix[lower] = matrix.T[lower] = self.triangle
        return matrix


class Census(Record):
    """What the patients of a masked sum's sites come to together. Each list has an entry for each class.

    Attributes:
        patients: The number whose scans go into the sums.
        pooled: Whether the sites that hold too few to report alone hold enough between them, so that theirs go in too.
    """

    patients: list[int]
    pooled: list[bool]


MODEL = "the model's weights"
ModelWeights = Annotated[dict[str, np.ndarray], MODEL]


class Undeclared(ValueError):
    """The error for a reply that holds something which its declaration does not allow."""


@dataclass(frozen=True)
class Gate:
    """The shapes that a run's replies may have, and a site's smallest reportable number of patients.

    Attributes:
        fewest_patients: Gives the fewest patients that some number of scans could show, in a class if one is named.
            Without it, as at the coordinator, each scan counts as a patient.
        masked: Whether the reply is to be masked, but for its `PerSite` fields.
        census: With one, the rule on patients holds for the masked total, and not for this site's part of it.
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
        shapes = {name: array.shape for name, array in getattr(request, "weights", {}).items()}
        return Gate(dimensions, shapes, min_class_count, **rules)

    def release(self, reply: RecordT, inherited: Sequence[Any] = (), label: int | None = None) -> RecordT:
        """A copy of `reply` without the statistics that cover too few patients, and within the rank limit."""
        fields = {}
        for name, info in type(reply).model_fields.items():
            gate = replace(self, masked=False, census=None) if PerSite in info.metadata else self
            fields[name] = gate._value(getattr(reply, name), [*info.metadata, *inherited], name, label)
        return type(reply).model_validate(fields)

    def _value(self, value: Any, declared: list[Any], name: str, label: int | None) -> Any:
        if value is None or isinstance(value, bool | int | float):
            return value
        if MODEL in declared:
            if {key: array.shape for key, array in value.items()} != self.model:
                raise Undeclared(f"'{name}' does not have the model's shapes")
            return value
        if isinstance(value, Aggregate | Directions | CountTable):
            return self._statistic(value, self.shape(declared, name), name, label)
        if self.masked and isinstance(value, np.ndarray | WholeScatter):
            return self._only_masked(value, self.shape(declared, name), name)
        if isinstance(value, Record):
            return self.release(value, declared, label)
        if isinstance(value, list) and len(value) <= _MAX_LIST and all(isinstance(v, Record) for v in value):
            return [self._value(item, declared, name, label) for item in value]
        if isinstance(value, dict) and all(
            k in range(self.dimensions["classes"]) and isinstance(v, Record) for k, v in value.items()
        ):
            by_class = {k: self._value(v, declared, name, k) for k, v in value.items() if not self._too_few(v, k)}
            return {k: v for k, v in by_class.items() if v is not None}
        raise Undeclared(f"'{name}' is neither a number, weights nor a declared aggregate")

    def _patients(self, count: float, stated: float | None, label: int | None) -> float:
        """The number of patients that the rule is applied to."""
        if self.census:
            return max(self.census.patients) if label is None else self.census.patients[label]
        if stated is not None:
            return stated
        return self.fewest_patients(count, label) if self.fewest_patients else count

    def _too_few(self, value: Record, label: int | None) -> bool:
        """Whether a record covers too few patients. It must have a `count` of scans."""
        if not hasattr(value, "count"):
            raise Undeclared(f"{type(value).__name__} is about one class but has no 'count'")
        stated = value.patients if isinstance(value, Aggregate | Directions) else None
        return bool(self._patients(value.count, stated, label) < self.min_class_count)

    def shape(self, declared: list[Any], name: str) -> tuple[int, ...]:
        """The shape that the annotations of the field `name` declare."""
        shape = next((item for item in declared if isinstance(item, Shape)), None)
        if shape is None:
            raise Undeclared(f"'{name}' declares no shape")
        named = self.dimensions
        return tuple(
            named[d] if isinstance(d, str) else d(named["classes"]) if callable(d) else d for d in shape.dimensions
        )

    def _only_masked(self, value: np.ndarray | WholeScatter, shape: tuple[int, ...], name: str) -> Any:
        """A bare array holds counts from which a census is made. A whole scatter needs that census."""
        if isinstance(value, np.ndarray):
            if value.shape == shape:
                return value
        elif self.census and value.triangle.shape == (shape[0] * (shape[0] + 1) // 2,):
            return None if self._too_few(value, None) else value
        raise Undeclared(f"'{name}' does not have its declared shape, or comes before the census")

    def _table(self, table: CountTable) -> CountTable:
        sizes = table.rows.sum(axis=1)
        stated = [None] * len(sizes) if table.patients is None else table.patients.tolist()
        patients = np.array([self._patients(size, stated[c], c) for c, size in enumerate(sizes.tolist())])
        enough = (patients if self.census else np.minimum(patients, sizes)) >= self.min_class_count
        return CountTable(rows=np.where(enough[:, None], table.rows, 0))

    def _statistic(
        self, value: Aggregate | Directions | CountTable, shape: tuple[int, ...], name: str, label: int | None
    ) -> Any:
        if isinstance(value, CountTable):
            if value.rows.shape == shape:
                return self._table(value)
        elif isinstance(value, Aggregate):
            if value.values.shape == shape:
                return None if self._too_few(value, label) else value
        elif value.vectors.shape[1:] == shape and value.weights.shape == value.vectors.shape[:1]:
            most = int(self._patients(value.count, value.patients, label)) // 2
            cut = Directions(count=value.count, vectors=value.vectors[:most], weights=value.weights[:most])
            return None if self._too_few(value, label) else cut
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
