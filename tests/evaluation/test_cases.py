import numpy as np

from octfl.evaluation.cases import answers_by_case
from octfl.models.volume_rule import VolumeRule

# Class 0 is a disease. A volume of five slices has a lesion in one; a single scan and an unlabelled one follow.
DISEASE = np.array([0.9, 0.1, 0.1, 0.1, 0.1, 0.2, 0.7])
PROBABILITIES = np.column_stack([DISEASE, 1 - DISEASE])
CASES = np.array([0, 0, 0, 0, 0, 1, 2])
PATIENTS = np.array([4, 4, 4, 4, 4, 5, 6])


def test_a_case_counts_once_by_the_rule_or_else_by_its_mean():
    labels = np.array([0, 0, 0, 0, 0, 1, -1])

    by_mean = answers_by_case(PROBABILITIES, labels, CASES, PATIENTS, None)
    by_rule = answers_by_case(PROBABILITIES, labels, CASES, PATIENTS, VolumeRule.of(1, np.log([0.5, 0.5])))

    np.testing.assert_allclose(by_mean.probabilities[:, 0], [1.3 / 5, 0.2])
    assert by_mean.patients.tolist() == [4, 5]
    assert by_mean.confusion().tolist() == [[0, 1], [0, 1]]
    assert by_rule.confusion().tolist() == [[1, 0], [0, 1]]


def test_slices_with_another_label_are_scored_apart_from_their_case():
    answers = answers_by_case(PROBABILITIES, np.array([0, 1, 1, 1, 1, -1, -1]), CASES, PATIENTS, None)
    assert answers.confusion().tolist() == [[1, 0], [0, 1]]


def test_no_labelled_scan_gives_an_empty_table():
    assert not answers_by_case(PROBABILITIES, np.full(7, -1), CASES, PATIENTS, None).confusion().any()
