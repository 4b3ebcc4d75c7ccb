import numpy as np
import pytest

from octfl.methods.common.mixtures import fit_two_gaussians
from octfl.methods.published.tabasco import selection
from octfl.methods.published.tabasco.training import refine_labels, semi_supervised_loss
from octfl.training.losses import sharpen
from tests.methods.worked import close, rows

PREDICTED = np.array([[7, 2, 1], [3, 6, 1], [1, 8, 1], [4, 5, 1]]) / 10


def test_both_scores(monkeypatch):
    monkeypatch.setattr(selection, "MIN_SCANS_IN_CLASS", 1)
    found = selection.select(np.array([[3.0, 0], [0, 2], [-1, 3], [2, 3]]), PREDICTED, np.zeros(4, dtype=int))
    top, sure = selection.confident_scans(PREDICTED)
    assert (top, sure.tolist()) == (1, [False, False, True, False])
    close(found.wjsd, (0.1173, 0.4788, 0.7358, 0.3429), 1e-3)
    close(found.acd, (-0.9487, 0.8944, 1, -0.3162), 1e-3)


@pytest.mark.parametrize(
    ("divergence", "low"),
    [
        ((0.02, 0.10, 0.20, 0.30, 0.66, 0.67, 0.68, 0.69), [0, 1, 2, 3]),
        ((0.02, 0.03, 0.04, 0.05, 0.50, 0.56, 0.62, 0.69), None),
        ((0.02, 0.68, 0.66, 0.69, 0.03, 0.67, 0.65, 0.64), [0, 4]),
        ((0.02, 0.03, 0.04, 0.69, 0.02, 0.03, 0.04, 0.05), None),
    ],
)
def test_the_choice_between_them(divergence, low):
    fitted, closeness = (
        fit_two_gaussians(np.array(divergence)),
        fit_two_gaussians(np.array([0.9, 0.85, 0.8, 0.88, 0.1, 0.15, 0.2, 0.12])),
    )
    assert (
        np.flatnonzero(fitted.low_posterior() > 0.5).tolist() if selection.prefers_wjsd(fitted, closeness) else None
    ) == low


def test_a_centroid_that_belongs_to_another_class():
    centroids, sizes = dict(enumerate(np.array([[0.8, 0], [0.78, 0.1], [0, 0.9]]))), {0: 5, 1: 40, 2: 30}
    assert [selection.centroid_is_foreign(c, centroids, sizes) for c in range(3)] == [True, False, False]


def test_a_tiny_class_keeps_every_label():
    predicted = np.random.default_rng(0).dirichlet(np.ones(2), 39)
    found = selection.select(predicted, predicted, (np.arange(39) < 9).astype(int))
    assert found.rules == {0: "wjsd"}
    assert (found.clean_probability[:9] == 1).all()


def test_targets_and_loss():
    close(refine_labels(rows((1, 0, 0)), rows(0.8), rows((0.5, 0.3, 0.2))), (0.9936, 0.0044, 0.0020), 1e-3)
    close(sharpen(rows((0.2, 0.7, 0.1)), 0.5), (0.0741, 0.9074, 0.0185), 1e-3)
    logits, targets = rows((0.6, 0.3, 0.1), (0.3, 0.6, 0.1)).log(), rows((0.9, 0.1, 0), (0.1, 0.9, 0))
    close(semi_supervised_loss(logits, targets, 1, 3.75, rows(0.5, 0.5, 0)), 0.8605, 1e-3)
    close(semi_supervised_loss(logits[:1], targets[:1], 1, 3.75, rows(0, 0, 0)), 0.5801, 1e-3)
