"""A site's steps in an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from octfl.data.records import Scan, patient_numbers
from octfl.data.subgroups import MAX_SUBGROUPS, value_key, value_of
from octfl.evaluation.cases import Answers
from octfl.evaluation.tally import Rubric, Tally, histograms, paired_moments
from octfl.federation.client.patients import patients_by_class, patients_in
from octfl.federation.client.site import Site
from octfl.federation.evaluation.cells import classes_of_site, patients_left, poolable_beside_scores, shown_cells
from octfl.federation.evaluation.messages import (
    Cells,
    Census,
    Column,
    Differences,
    Enrolment,
    Group,
    GroupRanks,
    Groups,
    GroupTallies,
    GroupTally,
    Plan,
    Ranks,
    SmallClasses,
)
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.statistics import Aggregate, CountTable
from octfl.federation.step import MaskedStep


@dataclass(frozen=True)
class _Scored:
    """Each model's answers for the same K cases, its rubric, and the first scan of each case.

    Attributes:
        withheld: Shape (C,). The classes that the site does not report on by itself.
        in_own_score: Whether its own score has given its right answers in those classes together.
    """

    answers: list[Answers]
    rubrics: list[Rubric]
    scans: list[Scan]
    withheld: np.ndarray
    in_own_score: bool


def _class_patients(answers: Answers) -> np.ndarray:
    return patients_by_class(answers.labels, answers.patients, answers.probabilities.shape[1])


@dataclass(frozen=True)
class _Pooled:
    """The cases that go into the pooled scores.

    Attributes:
        rows: For each of the `columns`, each case's row in `Cells`.
        least: The fewest patients that a cell may show.
    """

    answers: list[Answers]
    rubrics: list[Rubric]
    columns: list[Column]
    rows: list[np.ndarray]
    least: int

    def members(self, group: Group, cells: Sequence[Any]) -> tuple[Answers, bool]:
        """The answers of a group's cells that may be shown, and whether it has others at any site."""
        answers = self.answers[group.model]
        if group.column is None:
            return answers, False
        patients = cells[group.column].round()
        families = np.array(self.columns[group.column].families)
        family = families[group.value]
        values = np.flatnonzero(families == family).tolist()
        shown = shown_cells(patients[values], patients[MAX_SUBGROUPS + family], self.least)[values.index(group.value)]
        inside = (self.rows[group.column] == group.value) & shown[answers.labels]
        return answers.select(inside), bool(patients[group.value, ~shown].any())


def enrol(
    site: Site[Any],
    answers: Sequence[Answers],
    rubrics: Sequence[Rubric],
    scans: list[Scan],
    *,
    offered: int,
    withheld: np.ndarray | None = None,
) -> Enrolment:
    """Keep the models' answers for the steps that follow.

    Args:
        scans: Those that the answers were made from.
        offered: The number of scans that would have been scored, if all had a label of one class.
        withheld: In a training run, the classes that the site's own score shows only together.
    """
    first = answers[0]
    assert first.scans is not None
    assert first.slices is not None
    persons = patient_numbers(scans)[first.scans]
    counted = [replace(of_model, persons=persons) for of_model in answers]
    patients = _class_patients(first)
    if withheld is None:
        withheld = patients < site.min_class_count
        in_own_score = False
    else:
        in_own_score = patients_in(first.patients[withheld[first.labels]]) >= site.min_class_count
    site.set_working(_Scored(counted, list(rubrics), [scans[i] for i in first.scans], withheld, in_own_score))
    return Enrolment(
        unlabelled=offered - first.slices.sum(),
        min_class_count=site.min_class_count,
        patients=CountTable(rows=(patients * ~withheld)[:, None], patients=patients),
    )


@MaskedStep
def count_small_classes(site: Site[Any], request: Empty) -> SmallClasses:
    """Count the patients that the enrolment withheld. None of its classes counts for enough to be pooled alone."""
    scored = site.working(_Scored)
    cases = scored.answers[0].select(scored.withheld[scored.answers[0].labels])
    patients = np.minimum(_class_patients(cases), site.min_class_count - 1)
    left = patients_left(cases.labels, cases.patients, site.classes)
    if scored.in_own_score:
        return SmallClasses(patients=np.zeros_like(patients), left=left)
    return SmallClasses(patients=patients, left=np.zeros_like(left))


def _rows(site: str, scans: Sequence[Scan], column: Column) -> np.ndarray:
    """Each scan's row in `Cells`. At a site that has named no value, all are in none."""
    family = column.site_families.get(site)
    if family is None:
        return np.full(len(scans), -1)
    numbers = {value_key(value): n for n, value in enumerate(column.values) if column.families[n] == family}
    keys = (value_key(value_of(scan, column.name) or "") for scan in scans)
    return np.array([numbers.get(key, MAX_SUBGROUPS + family) for key in keys], dtype=np.int64)


def _cells(answers: Answers, rows: np.ndarray, classes: int) -> Cells:
    patients = patients_by_class(rows * classes + answers.labels, answers.patients, 2 * MAX_SUBGROUPS * classes)
    return Cells(patients=patients.reshape(-1, classes))


def _own_tally(answers: Answers, rubric: Rubric, least: int) -> Aggregate | None:
    if not len(answers.labels):
        return None
    vector = Tally.of(answers, rubric, least=least).as_vector()
    return Aggregate(count=len(answers.labels), values=vector, patients=patients_in(answers.patients))


def _pooled_and_shown(site: str, scored: _Scored, plan: Plan, least: int) -> tuple[np.ndarray, np.ndarray]:
    """The masks, (C,), of the site's classes that go into the pooled scores, and of those that its own scores show."""
    small = np.round(np.asarray(plan.small))
    if not plan.rows_known:
        return classes_of_site(site, plan.large, small, least)
    known = plan.large[site] > 0
    if scored.in_own_score:
        return known | poolable_beside_scores(np.round(np.asarray(plan.left)), len(known), least), known
    return known | (small >= least), known


@MaskedStep
def count_cells(site: Site[Any], request: Plan) -> Census:
    """Settle which cases are pooled, count their patients by subgroup, and report the site's own results."""
    scored = site.working(_Scored)
    least = max(request.min_class_count, site.min_class_count)
    in_pool, shown = _pooled_and_shown(site.name, scored, request, least)
    labels = scored.answers[0].labels
    included = in_pool[labels]
    own = (shown & ~scored.withheld)[labels]

    answers = [of_model.select(included) for of_model in scored.answers]
    rows = [_rows(site.name, scored.scans, column)[included] for column in request.columns]
    site.set_working(_Pooled(answers, scored.rubrics, request.columns, rows, least))
    return Census(
        columns=[_cells(answers[0], numbers, site.classes) for numbers in rows],
        omits_cases=not included.all(),
        own=_own_tally(scored.answers[0].select(own), scored.rubrics[0], least),
        partial=not own.all(),
    )


def _totals(group: Group) -> list[np.ndarray]:
    return [np.asarray(total) for total in group.histograms]


@MaskedStep
def rank_scores(site: Site[Any], request: Groups) -> GroupRanks:
    """Report the histograms of each group's scores, which only the sites can read."""
    pooled = site.working(_Pooled)
    ranks = []
    for group in request.groups:
        answers, _ = pooled.members(group, request.cells)
        ranks.append(Ranks(histograms=histograms(answers, pooled.rubrics[group.model], *_totals(group))))
    return GroupRanks(groups=ranks)


@MaskedStep
def tally_groups(site: Site[Any], request: Groups) -> GroupTallies:
    """Report each group's tally, with the site's cases ranked among those of all sites."""
    pooled = site.working(_Pooled)
    tallies = []
    for group in request.groups:
        answers, partial = pooled.members(group, request.cells)
        tally = Tally.of(answers, pooled.rubrics[group.model], _totals(group), pooled.least)
        tallies.append(GroupTally(tally=tally.as_vector(), partial=partial))
    return GroupTallies(groups=tallies)


@MaskedStep
def compare_models(site: Site[Any], request: Groups) -> Differences:
    """Report how two models differ on the same cases. The request has the pooled histograms of both."""
    pooled = site.working(_Pooled)
    of_all_sites = [_totals(group) for group in request.groups]
    return Differences(moments=paired_moments(pooled.answers, pooled.rubrics, of_all_sites))


STEPS = (count_small_classes, count_cells, rank_scores, tally_groups, compare_models)
