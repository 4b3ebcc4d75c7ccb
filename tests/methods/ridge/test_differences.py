import numpy as np
import pytest

from octfl.methods.ridge.differences import discreet, largest_shares, without_traces

LABELS = np.arange(60) % 3
RECORDED = np.eye(3)[LABELS]
EACH = np.arange(60)


def moved(rows, to):
    targets = RECORDED.copy()
    targets[rows] = np.eye(3)[to]
    return targets


def test_each_of_n_equal_changes_is_one_part_in_n():
    assert largest_shares(moved([0, 3, 6, 9], 1) - RECORDED, EACH)[:4] == pytest.approx([0.25, 0, 0, 0.25])


def test_a_lone_change_in_one_class_is_withheld_while_many_in_another_are_sent():
    many = moved([0, 3, 6, 9, 12], 1)
    targets = many.copy()
    targets[15] = 0, 0, 1
    np.testing.assert_array_equal(discreet(targets, [RECORDED], EACH, 5), many)


def test_many_changed_scans_of_one_patient_are_withheld():
    np.testing.assert_array_equal(discreet(moved(EACH[:30:3], 1), [RECORDED], EACH // 30, 5), RECORDED)


def test_a_change_cannot_be_isolated_by_comparing_with_an_older_sum():
    earlier = [RECORDED, moved([0, 3, 6, 9, 12, 15], 1)]
    np.testing.assert_array_equal(discreet(moved([15], 1), earlier, EACH, 5), RECORDED)


def test_no_difference_of_many_soft_passes_has_a_large_share_of_one_patient():
    rng = np.random.default_rng(0)
    sent = [RECORDED]
    for _ in range(6):
        sent.append(discreet(without_traces(rng.dirichlet(np.full(3, 0.2), 60)), sent, EACH, 5))
    assert max(largest_shares(a - b, EACH).max() for a in sent for b in sent) <= 0.4 + 1e-6
    assert not np.array_equal(sent[-1], RECORDED)
