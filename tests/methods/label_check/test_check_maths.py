import numpy as np
import pytest

from octfl.federation.protocol.scatter import Scatter
from octfl.methods.concord import soft_targets
from octfl.methods.label_check.accounts import (
    SHARPNESS,
    class_scores,
    class_sums,
    clean_fits,
    noise_rates,
    noisy_fit,
    scaled,
)
from octfl.methods.label_check.naming import renamings
from octfl.methods.label_check.whitening import spread_of, whitening
from octfl.training.embedding import WIDTH, Embedded


def test_a_scan_is_scored_without_its_own_patient_and_without_the_means_own_noise():
    x, groups = np.array([[1.0], [3.0], [2.0], [4.0]]), np.array([0, 0, 1, 2])
    weights = np.ones((4, 1))
    scores, known = class_scores(x, groups, weights, class_sums(x, groups, weights))
    # Without patient 0 the mean is (2 + 4) / 2 = 3, and the square of its length is taken as 2 · 4 = 8.
    assert scores[:2, 0] == pytest.approx([1 * 3 - 4, 3 * 3 - 4])
    assert known.all()
    assert not class_scores(x[:3], groups[:3], weights[:3], class_sums(x[:3], groups[:3], weights[:3]))[1].any()
    np.testing.assert_allclose(scaled(class_sums(x, groups, weights), 0.3), class_sums(x, groups, 0.3 * weights))


def test_the_clean_account_gives_the_worked_value():
    # Shares are equal, so each label has the probability 0.99 · sigmoid(sharpness · margin) + 0.005.
    right, swapped = clean_fits(np.array([[0.1, 0], [0, 0.1]]), np.array([0, 1]), renamings(2))
    assert right == pytest.approx(2 * np.log(0.99 / (1 + np.exp(-0.1 * max(SHARPNESS))) + 0.005))
    assert swapped == pytest.approx(2 * np.log(0.99 / (1 + np.exp(0.1 * min(SHARPNESS))) + 0.005))


def test_the_noisy_account_finds_a_planted_confusion_and_a_renaming_explains_a_total_one():
    true = np.arange(300) % 3
    scores, labels = np.eye(3)[true], np.where((true == 0) & (np.arange(300) < 120), 1, true)
    fit = noisy_fit(scores, labels)
    np.testing.assert_allclose(fit.counts, [[60, 0, 0], [40, 100, 0], [0, 0, 100]], atol=1)
    assert noise_rates(fit.counts, renamings(3))[0] == pytest.approx(40 / 300, abs=0.01)
    assert renamings(3)[clean_fits(scores, (true + 1) % 3, renamings(3)).argmax()].tolist() == [2, 0, 1]


def test_beyond_five_classes_only_swaps_are_tried():
    assert [len(renamings(classes)) for classes in (2, 5, 10)] == [2, 120, 46]
    assert ((renamings(10) != np.arange(10)).sum(axis=1) == [0] + [2] * 45).all()


def test_a_scatter_keeps_its_diagonal_but_not_the_span_of_a_small_site():
    rows = np.random.default_rng(0).normal(size=(30, WIDTH))
    scatter = Scatter.of(rows)
    assert scatter.top.vectors.shape == (15, WIDTH)
    np.testing.assert_allclose(np.diag(scatter.matrix()), (rows**2).sum(axis=0))


def test_whitening_damps_the_direction_in_which_scanners_differ():
    rng = np.random.default_rng(0)
    embedded = Embedded(rng.normal(size=(900, WIDTH)), 5 * rng.normal(size=(200, 1)) * np.eye(WIDTH)[0])
    lengths = np.linalg.norm(whitening([spread_of(embedded)], classes=4)[1], axis=1)
    assert lengths[0] < 0.25 * lengths[1:].min()


def test_a_soft_target_never_outvotes_the_label_in_force():
    targets = soft_targets(np.array([[0.55, 0.45], [0.9, 0.1]]), np.array([1, 0]))
    np.testing.assert_allclose(targets, [[0.5, 0.5], [0.9, 0.1]])
