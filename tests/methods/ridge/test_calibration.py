import numpy as np
import pytest
import torch
from scipy.special import softmax

from octfl.methods.ridge import calibration


def scans(classes, count=40):
    rng = np.random.default_rng(0)
    return rng.normal(0, 0.3, (count, classes)), rng.dirichlet(np.ones(classes), count), rng.uniform(0.2, 1, count)


def test_the_derivatives_are_those_of_the_weighted_cross_entropy():
    (scores, targets, weights), biases = scans(3), np.array([0.3, 0, -1])
    matrix = np.random.default_rng(1).normal(size=(3, 3))

    def loss(transposed):
        logits = torch.tensor(scores) @ transposed.T + torch.tensor(biases)
        return torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="none") @ torch.tensor(
            weights
        )

    gradient, hessian = calibration.derivatives(scores, matrix, biases, targets, weights)

    np.testing.assert_allclose(gradient, torch.autograd.functional.jacobian(loss, torch.tensor(matrix.T)))
    np.testing.assert_allclose(
        hessian.reshape(3, 3, 3, 3), torch.autograd.functional.hessian(loss, torch.tensor(matrix.T)), atol=1e-12
    )


@pytest.mark.parametrize("classes", [3, 17], ids=["the whole Hessian", "its blocks"])
def test_newton_steps_on_two_sites_sums_learn_a_confusion_that_both_have(classes):
    scores, _, weights = scans(classes, 4000)
    planted, matrix = calibration.initial_matrix(classes), calibration.initial_matrix(classes)
    planted[:2, :2] = 5
    targets = softmax(scores @ planted, axis=1)
    for _ in range(30):
        sites = [
            calibration.derivatives(scores[part], matrix, np.zeros(classes), targets[part], weights[part])
            for part in (slice(1000), slice(1000, None))
        ]
        matrix = calibration.newton_step(matrix, *map(sum, zip(*sites, strict=True)))
    assert np.abs(softmax(scores @ matrix, axis=1) - targets).sum(axis=1).mean() < 0.05


def test_a_sites_biases_are_the_log_of_its_class_shares_over_the_pooled_ones():
    shift = calibration.label_shift(np.eye(2)[[0, 0, 1]], np.array([1, 1.5, 0.5]), np.array([0.5, 0.5]))
    # With half a count added to each, the shares are 3/4 and 1/4.
    assert shift == pytest.approx(np.log([1.5, 0.5]))
