import numpy as np
import pytest

from octfl.methods.label_check.classes import ClassFindings, class_moments, pairwise_auc
from octfl.methods.label_check.edits import restricted, soft_targets
from octfl.methods.label_check.noise_model import Labels
from octfl.methods.label_check.renaming import best_renaming, renamings, wrong_labels

TRUE = np.arange(300) % 3
PLAIN = 12 * np.eye(3)[TRUE]


def gain(labels, log_likelihoods):
    return (
        labels.fit(log_likelihoods, noisy=True).log_likelihood - labels.fit(log_likelihoods, noisy=False).log_likelihood
    )


def test_the_clean_model_gives_the_worked_likelihood():
    fit = Labels(np.array([0, 1]), np.arange(2), 2).fit(np.log([[0.8, 0.2], [0.2, 0.8]]), noisy=False)
    # A label is right with probability 0.99, so each has 0.8 · 0.99 + 0.2 · 0.01 = 0.794.
    assert fit.log_likelihood == pytest.approx(2 * np.log(0.794))
    assert fit.posterior[0, 0] == pytest.approx(0.792 / 0.794)


def test_the_noisy_model_finds_a_planted_confusion():
    labels = Labels(np.where((TRUE == 0) & (np.arange(300) < 120), 1, TRUE), np.arange(300), 3)
    np.testing.assert_allclose(labels.fit(PLAIN, noisy=True).counts, [[60, 0, 0], [40, 100, 0], [0, 0, 100]], atol=1)
    assert gain(labels, PLAIN) > 100


def test_mistakes_that_calibrated_scores_expect_are_no_evidence_of_noise():
    rng = np.random.default_rng(0)
    log_likelihoods = 1.5 * (rng.normal(size=(300, 3)) + 1.5 * np.eye(3)[TRUE])
    assert (log_likelihoods.argmax(axis=1) != TRUE).mean() > 0.15
    assert gain(Labels(TRUE, np.arange(300), 3), log_likelihoods) < 2


def test_one_patients_many_odd_scans_count_for_less_than_many_patients_single_ones():
    labels = np.where((TRUE == 0) & (np.arange(300) < 120), 1, TRUE)
    assert gain(Labels(labels, np.where(labels != TRUE, -1, np.arange(300)), 3), PLAIN) < 5


def test_a_volume_is_borne_out_by_its_most_telling_slices_unless_it_has_none():
    labels, logits = Labels(np.ones(40, dtype=int), np.arange(40) // 20, 2), np.tile([3.0, 0], (40, 1))
    logits[:5] = 0, 2
    assert labels.pool_copied_labels(logits, 0).tolist() == [[0, 2]] * 20 + [[3, 0]] * 20
    assert labels.pool_copied_labels(logits, 1).tolist() == logits.tolist()  # a few healthy slices make no healthy eye


def test_a_patient_with_more_labels_than_eyes_has_no_volume():
    logits = np.random.default_rng(0).normal(size=(60, 3))
    assert (Labels(np.arange(60) % 3, np.zeros(60, dtype=int), 3).pool_copied_labels(logits, None) == logits).all()


def test_renamings_are_all_permutations_up_to_five_classes_and_then_swaps_and_the_candidate():
    assert [len(renamings(range(classes))) - 1 for classes in (2, 5, 10)] == [2, 120, 46]
    counts = np.roll(10 * np.eye(7), 1, axis=1)
    wrong = wrong_labels(counts, renamings(best_renaming(counts)))
    assert (wrong[0], wrong[1:-1].min(), wrong[-1]) == (70, 60, 0)


def test_the_auc_of_two_classes_follows_from_the_moments_of_their_logits():
    logits, members = np.array([[0.0, 0], [2, 0], [-1, 0], [1, 0]]), np.eye(2)[[0, 0, 1, 1]]
    # The differences have means 1 and 0, and variances 1: Φ(1/√2).
    assert pairwise_auc(class_moments(logits, members))[0, 1] == pytest.approx(0.7602, abs=1e-4)


def test_a_class_whose_scans_never_have_its_label_is_not_filled():
    moments, many = class_moments(PLAIN, np.eye(3)[TRUE]), np.full(3, 100)
    table = np.array([[100, 0, 90], [5, 100, 0], [9, 0, 1]])
    assert ClassFindings.of(many, many, moments, table).allowed_changes().any(axis=0).tolist() == [True, True, False]


def test_the_weight_of_a_class_that_may_not_be_given_stays_with_the_label():
    allowed = np.array([[False, False, True]] * 3)
    np.testing.assert_allclose(restricted(np.array([[0.1, 0.6, 0.3]]), np.array([0]), allowed), [[0.7, 0, 0.3]])


def test_a_soft_target_never_outvotes_the_label_in_force():
    targets = soft_targets(np.array([[0.55, 0.45], [0.9, 0.1]]), np.array([1, 0]))
    np.testing.assert_allclose(targets, [[0.5, 0.5], [0.9, 0.1]])
