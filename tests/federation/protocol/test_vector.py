from typing import Annotated

import numpy as np
import pytest

from octfl.federation.privacy.gate import Gate, Undeclared
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.protocol.statistics import Aggregate, CountTable, PerSite, Shape, WholeScatter
from octfl.federation.protocol.vector import Layout
from octfl.methods.common.averaging import Update, mean_of

GATE = Gate({"classes": 2}, model={"w": (2,), "steps": ()})


class Part(Record):
    score: float = 0
    votes: Annotated[CountTable | None, Shape("classes", "classes")] = None


class Reply(Record):
    parts: list[Part]
    means: Annotated[dict[int, Aggregate], Shape(1)] = {}
    scatter: Annotated[Scatter | WholeScatter | None, Shape(2)] = None
    own: Annotated[int, PerSite] = 0


def test_replies_add_up_field_by_field_and_what_is_absent_counts_as_zero():
    rows = np.array([[3.0, 0], [0, 1], [1, 1], [1, -1]])
    first = Reply(parts=[Part(score=1), Part(votes=CountTable(rows=np.eye(2)))], scatter=Scatter.of(rows, 4), own=7)
    second = Reply(
        parts=[Part(score=2), Part()],
        means={1: Aggregate(count=6, values=np.array([4.0]))},
        scatter=WholeScatter.of(np.array([[1.0, 2], [2, 5]]), 9),
    )

    total = Layout(Reply, GATE, 2).add([first, second])

    assert [(part.score, part.votes.rows.trace()) for part in total.parts] == [(3, 0), (0, 2)]
    assert [(mean.count, mean.values[0]) for mean in total.means.values()] == [(0, 0), (6, 4)]
    np.testing.assert_allclose(total.scatter.matrix(), [[12, 2], [2, 8]])
    assert (total.scatter.count, total.own) == (13, 0)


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
