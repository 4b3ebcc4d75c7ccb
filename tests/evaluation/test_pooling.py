"""Scores that are pooled from the sites' sums, the threshold for referral, and the withholding of small cells."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from octfl.evaluation.cases import Answers
from octfl.evaluation.measures import measure, scores_of
from octfl.evaluation.ranking import BINS, bins_of, threshold_for
from octfl.evaluation.tally import Rubric, Tally, histograms
from octfl.federation.evaluation.cells import patients_left, poolable_beside_scores, shown_cells
from octfl.models.referral import Referral

RUBRIC = Rubric(["ill", "well"], ["ill", "well"], Referral(["ill"], 0.5))


def answers_with(scores, labels):
    return Answers(np.column_stack([scores, 1 - scores]), np.asarray(labels), np.arange(len(scores)) // 2)


@pytest.mark.parametrize(("centre", "spread"), [(0, 2), (0.3, 1e-4), (-40, 3)])
def test_pooled_auc_is_that_of_one_place_however_the_scores_crowd(centre, spread):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    answers = answers_with(1 / (1 + np.exp(-centre - spread * (rng.normal(size=200) - labels))), labels)
    sites = [answers.select(answers.patients % 3 == site) for site in range(3)]

    first = sum(histograms(site, RUBRIC) for site in sites)
    second = sum(histograms(site, RUBRIC, first) for site in sites)
    total = sum(Tally.of(site, RUBRIC, [first, second]).as_vector() for site in sites)

    pooled = scores_of(Tally.from_vector(total, 2), RUBRIC)["referral"]
    central = measure(answers, RUBRIC)["referral"]
    assert pooled["auc"] == pytest.approx(central["auc"], abs=0.002)
    assert pooled["intervals"]["auc"] == pytest.approx(central["intervals"]["auc"], abs=0.002)


def test_referral_on_worked_values():
    found = measure(answers_with(np.array([0.9, 0.8, 0.3, 0.6, 0.2, 0.1, 0.05]), [0, 0, 0, 1, 1, 1, 1]), RUBRIC)

    rates = [found["referral"][key] for key in ("sensitivity", "specificity", "ppv", "npv", "auc")]
    assert rates == pytest.approx([2 / 3, 3 / 4, 2 / 3, 3 / 4, 11 / 12])
    assert [found["referral"]["roc"][step] for step in (0, 24, 25)] == pytest.approx([2 / 3, 2 / 3, 1], abs=1e-6)


def test_a_bin_of_few_cases_does_not_give_their_probabilities():
    answers = answers_with(np.array([0.91] * 5 + [0.6234]), [0] * 6)
    assert Tally.of(answers, RUBRIC, least=5).confidence[[6, 9]] == pytest.approx([0.65, 5 * 0.91])


@pytest.mark.parametrize("cases", [19, 59, 400])
def test_the_threshold_reaches_the_target_on_new_cases(cases):
    scores = np.random.default_rng(0).random((1000, cases))
    thresholds = [threshold_for(np.bincount(bins_of(row), minlength=BINS), 0.95) for row in scores]
    assert 1 - np.mean(thresholds) == pytest.approx(0.95, abs=0.004)  # the scores are uniform


@given(arrays(int, (4, 3), elements=st.integers(0, 9)), arrays(int, 3, elements=st.integers(0, 9)))
def test_what_a_class_withholds_is_nobody_or_enough_or_all(patients, others):
    shown = shown_cells(patients, others, 5)

    withheld = others + (patients * ~shown).sum(axis=0)
    assert (patients[shown] >= 5).all()
    assert ((withheld == 0) | (withheld >= 5) | ~shown.any(axis=0)).all()
    assert ((patients >= 5) & ~shown).sum(axis=0).max() <= 1


def poolable(withheld):
    classes = len(withheld[0])
    left = sum(patients_left(np.repeat(range(classes), sizes), np.arange(sum(sizes)), classes) for sizes in withheld)
    return poolable_beside_scores(left, classes, 5)


@given(arrays(int, (4, 4), elements=st.integers(0, 4), fill=st.nothing()))
def test_no_classes_totals_less_any_sites_scores_leave_only_a_few_patients(withheld):
    withheld = withheld[withheld.sum(axis=1) >= 5]  # only these sites' scores add up their small classes
    if not len(withheld):
        return
    pooled = poolable(withheld)

    for classes in itertools.product([False, True], repeat=4):
        for sites in itertools.product([False, True], repeat=len(withheld)):
            left = withheld[np.not_equal.outer(sites, pooled & classes)].sum()
            assert left == 0 or left >= 5


@pytest.mark.parametrize(
    ("withheld", "pooled"),
    [
        ([[2, 1, 2, 2], [1, 2, 2, 1], [2, 2, 1, 2]], [True] * 4),
        ([[3, 4, 3, 1], [3, 3, 4, 0]], [False, True, True, False]),
        ([[4, 2, 0], [4, 0, 2]], [False] * 3),
        ([[3] * 70] * 2, [True] * 12 + [False] * 58),
    ],
)
def test_small_cells_are_pooled_beside_the_sites_scores_where_that_is_safe(withheld, pooled):
    assert poolable(withheld).tolist() == pooled


def test_a_patient_in_two_classes_is_left_once():
    left = patients_left(np.array([0, 1, 0, 1, 2, 2, 2]), np.array([7, 7, 8, 8, 1, 2, 3]), 3)

    assert left.tolist() == [0, 2, 2, 2, 2, 2, 2, 0]
