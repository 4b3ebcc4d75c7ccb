from types import SimpleNamespace

import numpy as np
import pytest

from octfl.methods.label_check.classes import ClassFindings, class_moments, pairwise_auc
from octfl.methods.label_check.edits import restricted, soft_targets
from octfl.methods.label_check.noise_model import Labels, Parameters, symmetric_matrix
from octfl.methods.label_check.renaming import named_otherwise
from octfl.methods.label_check.second_opinion import SecondOpinion
from octfl.methods.label_check.separation import first_weight
from octfl.methods.ridge.histograms import histogram_of

TRUE = np.arange(300) % 3
PLAIN = 12 * np.eye(3)[TRUE]
EACH = np.arange(300)
FREE, TIED = 0.25, 1e6


def labelled(labels, groups=EACH, classes=3):
    return Labels(np.eye(classes, dtype=bool)[labels], groups)


def gain(labels, log_likelihoods, precision=FREE):
    noisy, clean = (labels.fit(log_likelihoods, precision, noisy=noisy) for noisy in (True, False))
    return noisy.log_likelihood - clean.log_likelihood


def test_the_clean_model_gives_the_worked_likelihood():
    parameters = Parameters(symmetric_matrix(2, 0.01), 0, np.full(2, 0.5), np.zeros(2), np.full(3, 1 / 3))
    fit = labelled([0, 1], np.arange(2), 2).expectation(np.log([[0.8, 0.2], [0.2, 0.8]]), parameters)
    # One scan in 100 misleads, so the class has 0.797, and the label 0.797 · 0.99 + 0.203 · 0.01 = 0.79106.
    assert fit.log_likelihood == pytest.approx(2 * np.log(0.79106))
    assert fit.posterior[0, 0] == pytest.approx(0.797 * 0.99 / 0.79106)


def test_a_scanner_that_shifts_every_score_towards_one_class_is_no_evidence_of_noise():
    log_likelihoods = 2.5 * (np.random.default_rng(0).normal(size=(300, 3)) + 2.5 * np.eye(3)[TRUE])
    shifted = log_likelihoods + np.array([7, 0, 0])
    assert gain(labelled(TRUE), shifted, TIED) > 10
    assert gain(labelled(TRUE), shifted) < 3


def test_a_coarse_label_is_right_for_any_of_its_classes_and_wrong_for_the_others():
    allowed = np.array([[True, True, False], [True, True, False], [False, False, True]])[TRUE]
    assert gain(Labels(allowed, EACH), PLAIN) < 5
    allowed[2:120:3] = True, True, False
    labels = Labels(allowed, EACH)
    fit = labels.fit(PLAIN, FREE, noisy=True)
    assert (fit.posterior.argmax(axis=1) == TRUE).all()
    np.testing.assert_allclose(labels.table(fit.posterior), [[100, 0, 20], [0, 100, 20], [0, 0, 60]], atol=1)


def test_the_noisy_model_finds_a_planted_confusion():
    labels = labelled(np.where((TRUE == 0) & (EACH < 120), 1, TRUE))
    np.testing.assert_allclose(
        labels.fit(PLAIN, FREE, noisy=True).counts, [[60, 0, 0], [40, 100, 0], [0, 0, 100]], atol=1
    )
    assert gain(labels, PLAIN) > 80


def test_mistakes_that_calibrated_scores_expect_are_no_evidence_of_noise():
    rng = np.random.default_rng(0)
    log_likelihoods = 1.5 * (rng.normal(size=(300, 3)) + 1.5 * np.eye(3)[TRUE])
    assert (log_likelihoods.argmax(axis=1) != TRUE).mean() > 0.15
    assert gain(labelled(TRUE), log_likelihoods) < 2


def test_one_patients_many_odd_scans_count_for_less_than_many_patients_single_ones():
    labels = np.where((TRUE == 0) & (np.arange(300) < 120), 1, TRUE)
    assert gain(labelled(labels, np.where(labels != TRUE, -1, EACH)), PLAIN) < 5


def test_a_volume_is_borne_out_by_its_most_telling_slices_unless_it_has_none():
    labels, logits = labelled(np.ones(40, dtype=int), np.arange(40) // 20, 2), np.tile([3.0, 0], (40, 1))
    logits[:5] = 0, 2
    assert labels.pool_copied_labels(logits, 0).tolist() == [[0, 2]] * 20 + [[3, 0]] * 20
    assert labels.pool_copied_labels(logits, 1).tolist() == logits.tolist()  # a few healthy slices make no healthy eye


def test_a_patient_with_more_labels_than_eyes_has_no_volume():
    logits = np.random.default_rng(0).normal(size=(60, 3))
    assert (labelled(np.arange(60) % 3, np.zeros(60, dtype=int)).pool_copied_labels(logits, None) == logits).all()


@pytest.mark.parametrize(
    ("counts", "disputed"),
    [
        ([[1, 24, 0], [23, 2, 1], [0, 1, 50]], [0, 1]),
        ([[0, 24, 0], [0, 0, 0], [0, 1, 50]], [0, 1]),
        ([[0, 25, 0], [0, 0, 25], [25, 0, 0]], [0, 1, 2]),
        ([[8, 17, 0], [17, 8, 0], [0, 0, 200]], []),
        ([[25, 0, 0], [0, 25, 0], [0, 0, 25]], []),
    ],
    ids=["a swap", "a swap with a class it lacks", "a rotation", "many mistakes", "right labels"],
)
def test_only_names_that_differ_throughout_are_disputed(counts, disputed):
    assert np.flatnonzero(named_otherwise(np.array(counts, dtype=float))).tolist() == disputed


@pytest.mark.parametrize(
    ("separations", "weights"),
    [
        ([1, 0.1, 0.1, 0.1], [None] * 4),
        ([1, 1, 1, 0.1, 0.1], [None] * 5),
        ([1, 0.3, 0.1, 0.1, 0.1], [1, 1, 0.05, 0.05, 0.05]),
    ],
)
def test_no_site_is_singled_out_by_its_first_weight(separations, weights):
    assert [first_weight(own, histogram_of(np.array(separations))) for own in separations] == weights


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
    np.testing.assert_allclose(
        restricted(np.array([[0.1, 0.6, 0.3]]), np.array([[True, False, False]]), allowed), [[0.7, 0, 0.3]]
    )


def test_a_soft_target_never_outvotes_the_label_in_force():
    targets = soft_targets(np.array([[0.55, 0.45], [0.9, 0.1]]), np.eye(2, dtype=bool)[[1, 0]])
    np.testing.assert_allclose(targets, [[0.5, 0.5], [0.9, 0.1]])


def second_opinion(scores):
    """That of other sites which give these scores to 200 patients, of whom the first half are of class 0."""
    check = SimpleNamespace(
        scans=SimpleNamespace(weights=np.ones(200)),
        summed=SimpleNamespace(class_weights=np.zeros(2)),
        recorded=np.eye(2).repeat(100, axis=0),
        fit=SimpleNamespace(scores_by_the_others=lambda *_: np.column_stack([scores, -scores])),
    )
    return SecondOpinion(check, SimpleNamespace(class_weights=np.full(2, 50), sums=np.zeros((3, 2))))


@pytest.mark.parametrize(
    ("margin", "is_reversed", "doubted"), [(0.4, False, False), (0, False, True), (-0.4, True, True)]
)
def test_the_other_sites_bear_out_corrections_only_if_they_separate_the_classes(margin, is_reversed, doubted):
    """Unit variance and margins of ±0.4 give an AUC of Φ(±0.8 / √2): 0.71 or 0.29."""
    others = second_opinion(np.tile([1.0, -1], 100) + np.repeat([margin, -margin], 100))
    labelling = np.eye(2).repeat(100, axis=0)
    assert others.reversed_classes(labelling).tolist() == [is_reversed] * 2
    assert others.doubts_corrections(labelling, np.array([[70, 30], [30, 70]])) == doubted
