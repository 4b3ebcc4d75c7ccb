from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
import pytest
from pydantic import create_model

from octfl.federation.client.patients import fewest_patients
from octfl.federation.privacy.gate import Gate, Undeclared
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import (
    Aggregate,
    Census,
    CountTable,
    Directions,
    ModelWeights,
    PerSite,
    Shape,
    WholeScatter,
)

GATE = Gate({"classes": 2, "features": 3}, model={"w": (2, 3)}, min_class_count=5)


class Loose(Record):
    value: object


# Class 0: one patient's 49 slices and three single scans. Class 1: six patients with two scans each.
GROUPS = np.repeat(np.arange(10), [49, 1, 1, 1, 2, 2, 2, 2, 2, 2])
LABELS = (GROUPS > 3).astype(int)
AT_SITE = replace(GATE, fewest_patients=partial(fewest_patients, GROUPS, [LABELS]))
BY_CLASS = Annotated[dict[int, Aggregate], Shape("features")]


def released(declaration, value, gate=GATE):
    return gate.apply(create_model("Reply", __base__=Record, field=(declaration, ...))(field=value)).field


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
    ("count", "label", "patients"),
    [(52, 0, 4), (50, 0, 2), (12, 1, 6), (9, 1, 5), (8, 1, 4), (64, None, 10), (12, None, 1), (13, 1, 1), (0, 1, 0)],
)
def test_without_a_stated_number_the_gate_takes_the_fewest_patients_that_the_scans_could_show(count, label, patients):
    assert fewest_patients(GROUPS, [LABELS], count, label) == patients


def test_one_patients_slices_pass_no_rule():
    means = {0: Aggregate(count=52, values=np.ones(3)), 1: Aggregate(count=12, values=np.ones(3))}
    table = CountTable(rows=np.array([[50, 2], [1, 11]]))
    directions = Directions(count=12, vectors=np.eye(3), weights=np.ones(3), patients=5)

    assert list(released(BY_CLASS, means, AT_SITE)) == [1]
    assert released(Annotated[CountTable, Shape(2, 2)], table, AT_SITE).rows.tolist() == [[0, 0], [1, 11]]
    assert len(released(Annotated[Directions, Shape(3)], directions, AT_SITE).vectors) == 2


def test_a_stated_number_of_patients_counts_and_is_not_sent():
    means = {c: Aggregate(count=12, values=np.ones(3), patients=n) for c, n in enumerate([5, 4])}
    assert {c: set(m.model_dump()) for c, m in released(BY_CLASS, means, AT_SITE).items()} == {0: {"count", "values"}}


def test_under_masks_the_rule_holds_for_the_total_but_not_for_what_goes_in_the_clear():
    gate = replace(AT_SITE, masked=True, census=Census(patients=[5, 4], pooled=[True, False]))
    means = {0: Aggregate(count=52, values=np.ones(3)), 1: Aggregate(count=12, values=np.ones(3))}

    assert list(released(BY_CLASS, means, gate)) == [0]
    assert list(released(Annotated[BY_CLASS, PerSite], means, gate)) == [1]
    assert list(released(BY_CLASS, means, replace(gate, census=None))) == [1]


@pytest.mark.parametrize("gate", [GATE, replace(GATE, masked=True)])
def test_a_whole_scatter_needs_masks_and_a_census(gate):
    with pytest.raises(Undeclared):
        released(Annotated[WholeScatter, Shape(3)], WholeScatter.of(np.eye(3), 50, 50), gate)


@pytest.mark.parametrize(
    ("declaration", "value"),
    [
        (str, "/data/Smith.png"),
        (np.ndarray, np.zeros(40)),
        (Annotated[np.ndarray, Shape("classes")], np.zeros(2)),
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
