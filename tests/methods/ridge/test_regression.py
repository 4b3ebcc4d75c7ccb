import numpy as np
import pytest

from octfl.methods.ridge import regression


def test_a_patients_scans_weigh_one_over_the_root_of_their_number():
    assert regression.patient_weights(np.array([0, 1, 1, 1, 1])).tolist() == [1, 0.5, 0.5, 0.5, 0.5]


def test_two_sites_sums_standardise_as_all_scans_together_would():
    features, weights = np.array([[1.0], [3.0], [8.0]]), np.array([1, 1, 2.0])
    sums = regression.power_sums(features[:1], weights[:1]) + regression.power_sums(features[1:], weights[1:])
    # The mean is (1 + 3 + 16) / 4 = 5, and the variance (16 + 4 + 18) / 4 = 9.5.
    assert np.ravel(regression.mean_and_scale(sums)) == pytest.approx([5, 9.5**0.5], rel=1e-3)


@pytest.mark.parametrize("sizes", [(1, 1, 2, 3, 3, 5), (1, 2, 20, 20)], ids=["few scans", "more scans than features"])
def test_the_scores_and_the_leverage_are_those_of_a_refit_without_the_patient(sizes):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, elsewhere = (
        np.column_stack([rng.normal(size=(n, 7)), np.full(n, regression.CONSTANT)]) for n in (len(groups), 30)
    )
    weights, targets = regression.patient_weights(groups), rng.dirichlet(np.ones(3), len(x))
    others = elsewhere.T @ rng.dirichlet(np.ones(3), 30)
    moments = regression.second_moments(x, weights) + elsewhere.T @ elsewhere

    found = regression.LeavePatientOut(x, groups, weights, moments)

    penalty = regression.RIDGE * (weights.sum() + 30) * np.eye(8)
    for patient in range(len(sizes)):
        own, rest = groups == patient, (x.T * weights)[:, groups != patient]
        inverse = np.linalg.inv(rest @ x[~own] + elsewhere.T @ elsewhere + penalty)
        refit = x[own] @ inverse @ (others + rest @ targets[~own])
        np.testing.assert_allclose(found.scores(others, targets)[own], refit, atol=1e-9)
        np.testing.assert_allclose(found.leverage[own], np.diag(x[own] @ inverse @ x[own].T))
