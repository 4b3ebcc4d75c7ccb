from typing import Annotated

import numpy as np
import pytest
from pydantic import create_model

from octfl.federation.client.gate import Aggregate, CountTable, Directions, Gate, ModelWeights, Shape, Undeclared
from octfl.federation.protocol.records import Record

GATE = Gate({"classes": 2, "features": 3}, model={"w": (2, 3)}, min_class_count=5)


class Loose(Record):
    value: object


def released(declaration, value):
    return GATE.release(create_model("Reply", __base__=Record, field=(declaration, ...))(field=value)).field


def test_a_class_statistic_over_too_few_scans_stays_at_the_site():
    means = {0: Aggregate(count=5, values=np.ones(3)), 1: Aggregate(count=4.9, values=np.ones(3))}
    assert list(released(Annotated[dict[int, Aggregate], Shape("features")], means)) == [0]


def test_a_table_is_withheld_row_by_row():
    table = released(Annotated[CountTable, Shape("classes", "classes")], CountTable(rows=np.array([[4, 1], [1, 3]])))
    assert table.rows.tolist() == [[4, 1], [0, 0]]


def test_at_most_half_as_many_directions_as_scans_leave():
    directions = Directions(count=5, vectors=np.eye(3), weights=np.ones(3))
    assert released(Annotated[Directions, Shape("features")], directions).vectors.shape == (2, 3)


@pytest.mark.parametrize(
    ("declaration", "value"),
    [
        (str, "/data/Smith.png"),
        (np.ndarray, np.zeros(40)),
        (list[float], [0.1, 0.2]),
        (dict[int, float], {0: 0.1}),
        (Aggregate, Aggregate(count=40, values=np.zeros(40))),
        (Annotated[Aggregate, Shape("classes")], Aggregate(count=40, values=np.zeros(40))),
        (dict[int, Loose], {0: Loose(value=1)}),
        (Loose, Loose(value="Smith")),
        (ModelWeights, {"w": np.zeros((2, 3)), "pixels": np.zeros((32, 32))}),
    ],
)
def test_text_per_scan_values_and_undeclared_arrays_are_refused(declaration, value):
    with pytest.raises(Undeclared):
        released(declaration, value)
