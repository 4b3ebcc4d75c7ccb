from typing import Annotated

import numpy as np
import pytest

from octfl.federation.privacy.gate import Gate, Undeclared
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import (
    Aggregate,
    CountTable,
    ForSites,
    PerSite,
    Shape,
    WholeScatter,
    from_triangle,
)
from octfl.federation.protocol.vector import Layout
from octfl.methods.common.averaging import Update, mean_of

GATE = Gate({"classes": 2}, model={"w": (2,), "steps": ()})


class Part(Record):
    score: float = 0
    votes: Annotated[CountTable | None, Shape("classes", "classes")] = None


class Reply(Record):
    parts: list[Part]
    means: Annotated[dict[int, Aggregate], Shape(1)] = {}
    own: Annotated[int, PerSite] = 0


def test_replies_add_up_field_by_field_and_what_is_absent_counts_as_zero():
    first = Reply(parts=[Part(score=1), Part(votes=CountTable(rows=np.eye(2)))], own=7)
    second = Reply(
        parts=[Part(score=2), Part()],
        means={1: Aggregate(count=6, values=np.array([4.0]))},
    )

    total = Layout(Reply, GATE, 2).add([first, second])

    assert [(part.score, part.votes.rows.trace()) for part in total.parts] == [(3, 0), (0, 2)]
    assert [(mean.count, mean.values[0]) for mean in total.means.values()] == [(0, 0), (6, 4)]
    assert total.own == 0


def test_a_whole_scatter_travels_as_its_lower_triangle_in_a_sealed_slot():
    class Moments(Record):
        scatter: Annotated[WholeScatter | None, Shape(2), ForSites] = None

    layout = Layout(Moments, GATE, 0)
    vector = layout.flatten(Moments(scatter=WholeScatter.of(np.array([[1.0, 2], [2, 5]]), 9, 9)))

    (slot,) = layout.sealed
    assert vector[slot.place].tolist() == [1, 2, 5]
    assert from_triangle(vector[slot.place]).tolist() == [[1, 2], [2, 5]]


def test_a_list_of_another_length_is_refused():
    with pytest.raises(Undeclared):
        Layout(Reply, GATE, 2).flatten(Reply(parts=[Part()]))


def test_updates_add_up_to_their_mean_by_size():
    models = [{"w": np.float32([k, -k]), "steps": np.array(k)} for k in (1, 5)]
    updates = [Update(weights=models[0], scans=30, loss=1), Update(weights=models[1], scans=10, loss=3)]

    total = Layout(Update, GATE, 0).add(updates)

    mean = mean_of(total, models[0])
    assert (mean["w"].tolist(), mean["steps"].tolist(), total.loss / total.scans) == ([2, -2], 2, 1.5)
    assert [array.dtype for array in mean.values()] == [np.float32, np.int64]
