import numpy as np
import pytest
import torch
from scipy.special import softmax

from octfl.methods.baselines import fedelc, fedned, fednoro, rofl
from octfl.methods.baselines.robust_losses import self_regularisation_loss
from octfl.methods.common.mixtures import high_group
from octfl.methods.settings import FedLsrSettings
from octfl.training.losses import cross_entropy, log_prior, squared_drift, symmetric_cross_entropy
from tests.methods.worked import close, labels, rows

Z, Y = rows((2, 1, 0)), labels(1)


def test_the_proximal_term_and_its_gradient():
    layer = torch.nn.Linear(2, 1, bias=False)
    drift = squared_drift(layer)
    layer.weight.data += torch.tensor([3.0, 4.0])
    (term := 0.2 / 2 * drift()).backward()
    close(term, 2.5)
    close(layer.weight.grad, (0.6, 0.8))


def test_symmetric_cross_entropy():
    close(symmetric_cross_entropy(Z, Y, 0, 1), 6.956308)
    close(symmetric_cross_entropy(Z, Y), 7.097068)


@pytest.mark.parametrize(("variant", "expected"), [("code", 1.814225), ("paper", 1.854134)])
def test_fedlsr(variant, expected):
    close(self_regularisation_loss((Z, rows((1, 2, 0))), Y, 0.7, 1, FedLsrSettings(variant=variant)), expected)


def test_rofl_keeps_small_losses_and_overrides_a_scan_far_from_its_centroid():
    logits = rows((2, 1, 0), (0, 2, 1), (0, 1, 2), (3, 0, 0))
    kept = rofl.select_small_losses(cross_entropy(logits, labels(0, 1, 0, 0)).numpy(), 0.25)
    assert kept.tolist() == [0, 1, 3]
    close(rofl.entropy_regularised_loss(logits[kept], labels(0, 1, 0), 0.8).mean(), 0.845081)
    close(rofl.entropy_regularised_loss(logits[kept], labels(0, 2, 0), 0.8).mean(), 1.178414)
    centroids = {0: np.array([9.0, 0]), 1: np.array([0, 1.0])}
    assert rofl.near_own_centroid(np.array([[1.0, 2]] * 3), np.arange(3), centroids).tolist() == [False, True, True]


def test_rofl_centroids():
    close(rofl.update_centroid(np.array([1.0, 0]), np.ones(2)), (1, 0.5))
    reports = [np.array([2.0, 0]), np.ones(2)]
    close(rofl.merge_centroids(np.array([1.0, 0]), reports), (1.585786, 0.414214))
    for useless in (None, np.array([-1.0, 0])):
        close(rofl.merge_centroids(useless, reports), (1.5, 0.5))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((10, 30, 60), (0.971480, 0.316228, 0.447279)), ((10, 30, 0), (0.645056, 0.117895, 0.223327))],
)
def test_fednoro_loss(counts, expected):
    adjusted = Z + torch.tensor(log_prior(np.array(counts), drop_absent=True))
    found = [
        fednoro.noisy_site_loss(adjusted, Y, rows((0, 2, 1)), rows(counts).sign(), weight) for weight in (0, 1, 0.8)
    ]
    close(torch.cat(found), expected)


def test_fednoro_ramp_and_detection():
    close([0.8 * fednoro.distillation_ramp(t, 10, 100) for t in (10, 30, 49)], (0.005390, 0.244177, 0.8))
    losses = np.array([[0.2, 0.3, np.nan, 1], [0.3, np.nan, np.nan, 1], [1.2, 1.5, np.nan, 1], [1.0, 1.1, np.nan, 1]])
    close(profiles := fednoro.loss_profiles(losses), [(0, 0), (0.1, 0), (1, 1), (0.8, 0.666667)])
    assert high_group(profiles).tolist() == [False, False, True, True]


def test_fedelc():
    settings, given, predicted = fedelc.FedElcSettings(), rows((0, 1, 0)), softmax(Z.numpy(), axis=1)
    close(fedelc.label_learning_loss(Z, 10 * given, given, settings), 2.295648)
    stepped = fedelc.label_gradient_step(10 * given.numpy(), predicted, given.numpy(), settings)
    close(stepped, (3.464418, 6.067051, 0.468531))
    close(fedelc.merge_with_predictions(stepped, predicted), (3.669866, 5.862801, 0.467333))


@pytest.mark.parametrize("classes", range(2, 9))
def test_a_fedelc_label_moves_to_a_sure_prediction_within_two_rounds_and_stays(classes):
    given, predicted = np.eye(classes)[:1], np.full((1, classes), 0.02 / (classes - 1))
    predicted[0, 1], logits, tops = 0.98, 10 * given, []
    for _ in range(12):
        logits = fedelc.merge_with_predictions(
            fedelc.label_gradient_step(logits, predicted, given, fedelc.FedElcSettings()), predicted
        )
        tops.append(logits.argmax())
    assert tops[1:] == [1] * 11


def test_fedned():
    assert fedned.too_uncertain({"a": 0.3, "b": 0.4, "c": 1.1}, 1.2) == ["c"]
    assert fedned.too_uncertain({"a": 0.3, "b": 0.3}, 1) == []
    assert fedned.too_uncertain({"a": 0.5, "b": 0.6, "marked": 0}, 1.2, reference=[0.5, 0.6, 1.1]) == []
    assert fedned.too_uncertain({"a": 0.5, "b": 0.6}, 1.2, reference=[0.5, 0.6, 0]) == ["b"]
    close(fedned.negative_distillation_loss(Z, Z[:, None]), 0.320157)
    close(fedned.negative_distillation_loss(2 * rows((0.186324, 0.307196, 0.506480)).log(), Z[:, None]), 0)
    head, masks = {"weight": 50 * np.eye(2), "bias": np.zeros(2)}, np.eye(2)[:, None]
    close(fedned.dropout_uncertainty(np.ones((1, 2)), head, masks), np.log(2))
