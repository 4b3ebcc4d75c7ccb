import numpy as np
import pytest

from octfl.evaluation.cases import Answers
from octfl.evaluation.intervals import Terms, estimate, mean_of, moments
from octfl.evaluation.measures import by_class
from octfl.evaluation.ranking import placements
from octfl.evaluation.scores import Estimate
from octfl.evaluation.wilson import wilson


def proportion(hits, patients):
    return estimate(moments(Terms(hits, np.ones_like(hits)), patients))


def auc(scores, positive, patients):
    return estimate(moments(Terms(placements(scores, positive, ~positive, ()), positive, ~positive), patients))


def ends(estimate):
    return estimate.low, estimate.high


def test_wilson_gives_the_textbook_interval():
    assert wilson(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson(0, 10) == pytest.approx((0, 3.8415 / 13.8415), abs=1e-4)


def test_copies_of_a_patients_scan_add_no_certainty():
    hits, patients = np.arange(10) < 8, np.arange(10)
    # The variance is 0.8 · 0.2 / 9, so the ten patients are worth nine scans, less the cost of Student's t with 9 df.
    expected = wilson(0.8, 9 * (1.96 / 2.2622) ** 2)
    for copies in (1, 20):
        assert ends(proportion(hits.repeat(copies), patients.repeat(copies))) == pytest.approx(expected, abs=1e-4)


def test_a_perfect_score_keeps_its_doubt_and_one_patient_gives_no_interval():
    perfect = np.ones(60, dtype=bool)
    assert ends(proportion(perfect, np.arange(60) // 10)) == pytest.approx((6 / (6 + 1.96**2), 1), abs=1e-4)
    assert ends(proportion(perfect, np.zeros(60, dtype=int))) == (None, None)


def test_auc_counts_a_tie_as_half():
    # Of the four pairs of a positive and a negative, three are in order and one is tied.
    assert auc(np.array([2.0, 1, 1, 0]), np.array([True, True, False, False]), np.arange(4)).value == 3.5 / 4


def test_intervals_cover_the_truth_when_a_patients_scans_are_alike():
    rng, patients, covered = np.random.default_rng(0), np.arange(60).repeat(6), []
    positive = patients < 25
    for _ in range(1500):
        scores = positive + 0.8**0.5 * rng.normal(size=60)[patients] + 0.2**0.5 * rng.normal(size=360)
        # Unit normals that lie 1 apart: AUC is Φ(1/√2), and Φ(1) of the positives exceed 0.
        found = auc(scores, positive, patients), proportion(scores[positive] > 0, patients[positive])
        covered.append([e.low <= truth <= e.high for e, truth in zip(found, (0.7602, 0.8413), strict=True)])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.02)


def test_each_class_is_scored_against_the_rest():
    probabilities = np.array([[0.9, 0.1, 0], [0.4, 0.6, 0], [0.45, 0.55, 0], [0.2, 0.8, 0], [0.1, 0.9, 0]])
    found = by_class(
        Answers(probabilities, np.array([0, 0, 1, 1, 1]), np.array([0, 0, 1, 2, 2])), ["a", "b", "c"]
    ).model_dump()
    values = {
        name: [row[key] and row[key]["value"] for key in ("sensitivity", "specificity", "auroc")]
        for name, row in found["classes"].items()
    }
    assert values == {"a": [0.5, 1, pytest.approx(5 / 6)], "b": [1, 0.5, pytest.approx(5 / 6)], "c": [None, 1, None]}
    assert (found["patients"], found["classes"]["b"]["patients"], found["accuracy"]["value"]) == (3, 2, 0.8)


def test_an_interval_is_what_resampling_the_patients_gives():
    rng, patients = np.random.default_rng(0), np.arange(300).repeat(4)
    hits = rng.random(1200) < rng.beta(2, 0.6, 300)[patients]
    resampled = hits.reshape(300, 4).mean(axis=1)[rng.integers(300, size=(4000, 300))].mean(axis=1)
    assert ends(proportion(hits, patients)) == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.004)


def test_a_mean_of_shares_adds_their_margins_in_quadrature():
    wide, lone = Estimate(value=0.8, low=0.5, high=0.9), Estimate(value=1, low=None, high=None)
    assert ends(mean_of([wide, Estimate(value=1, low=0.6, high=1)])) == pytest.approx((0.9 - 0.25, 0.9 + 0.05))
    assert ends(mean_of([wide, lone])) == pytest.approx((0.9 - 1.09**0.5 / 2, 0.95))
    assert ends(mean_of([lone, lone])) == (None, None)
