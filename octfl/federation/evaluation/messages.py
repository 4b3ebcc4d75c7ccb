"""The requests and replies of an evaluation. C counts the run's classes."""

from typing import Annotated

import numpy as np

from octfl.data.subgroups import MAX_SUBGROUPS
from octfl.evaluation.intervals import MOMENTS
from octfl.evaluation.ranking import BINS
from octfl.evaluation.tally import Tally, measures
from octfl.federation.evaluation.cells import class_sets
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, CountTable, ForSites, PerSite, Shape
from octfl.federation.protocol.sums import Sealed

Pooled = np.ndarray | Sealed
"""A total that is `Sealed` in the request, and an array at the site."""


class Enrolment(Record):
    """What a site has scored.

    Attributes:
        unlabelled: The number of scans that it could not score, for want of a label.
        patients: Its patients in each class that has enough to report on.
    """

    unlabelled: int
    min_class_count: Annotated[int, PerSite]
    patients: Annotated[CountTable, Shape("classes", 1), PerSite]


class SmallClasses(Record):
    """A site's patients in each class of which it has too few to report on.

    If its own score has added those classes up, it gives the `patients_left` instead. The other field is zero.
    """

    patients: Annotated[np.ndarray, Shape("classes"), ForSites]
    left: Annotated[np.ndarray, Shape(lambda classes: len(class_sets(classes))), ForSites]


class Column(Record):
    """A column to report by.

    Sites that name a common value are one family, with all their values. A family's total can be had by adding up its
    sites' own results, so its small cells can only be hidden among its other cells.

    Attributes:
        families: The number of each value's family.
        site_families: That of each site which has named a value.
    """

    name: str
    values: list[str]
    families: list[int]
    site_families: dict[str, int]


class Plan(Record):
    """All that the sites need to withhold the same cells.

    Attributes:
        min_class_count: The largest of the sites'.
        large: The `patients` of each site's enrolment, (C,).
        small: The total `patients` of `SmallClasses`.
        left: Their total `left`.
        rows_known: Whether the coordinator already has each site's results for its large classes.
    """

    min_class_count: int
    large: dict[str, np.ndarray]
    small: Pooled
    left: Pooled
    rows_known: bool
    columns: list[Column]


class Cells(Record):
    """A site's patients by their value in one column, and by class. Further rows hold each family's other patients."""

    patients: Annotated[np.ndarray, Shape(2 * MAX_SUBGROUPS, "classes"), ForSites]


class Census(Record):
    """A site's cells for each column, and its own results.

    Attributes:
        omits_cases: Whether it leaves cases out of the pooled scores.
        own: Its tally of the classes that it may show, if there are any.
        partial: Whether `own` lacks some of its cases.
    """

    columns: list[Cells]
    omits_cases: bool
    own: Annotated[Aggregate | None, Shape(Tally.size), PerSite]
    partial: Annotated[bool, PerSite]


class Group(Record):
    """One model's answers for all cases, or for those with the value of that number in the column of that number.

    Attributes:
        histograms: Those of all sites that have been pooled so far.
    """

    model: int = 0
    column: int | None = None
    value: int = 0
    histograms: list[Pooled] = []


class Groups(Record):
    """Some groups, with the total of each column's `Cells`."""

    groups: list[Group]
    cells: list[Pooled]


class Ranks(Record):
    """The histograms of a site's scores in one group."""

    histograms: Annotated[np.ndarray, Shape(lambda classes: classes + 2, 2, BINS), ForSites]


class GroupRanks(Record):
    """The histograms of each group that was asked for."""

    groups: list[Ranks]


class GroupTally(Record):
    """A site's part of one group's tally, and whether any of the group's cells is withheld."""

    tally: Annotated[np.ndarray, Shape(Tally.size)]
    partial: bool


class GroupTallies(Record):
    """The tally of each group that was asked for."""

    groups: list[GroupTally]


class Differences(Record):
    """A site's part of the `paired_moments` of two models."""

    moments: Annotated[np.ndarray, Shape(lambda classes: len(measures(classes)), MOMENTS)]
