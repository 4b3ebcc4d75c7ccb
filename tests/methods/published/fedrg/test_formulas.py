import numpy as np

from octfl.methods.common.vectors import unit
from octfl.methods.published.fedrg import geometry
from octfl.methods.published.fedrg.client import noise_absorbing_loss
from octfl.methods.settings import FedRgSettings
from octfl.training.losses import contrastive
from tests.methods.worked import close, labels, rows

MIXTURE = geometry.Mixture(
    means=np.eye(3)[:2], concentrations=np.full(2, 10.0), weights=np.full(2, 0.5), background=0.05
)


def test_the_contrastive_loss_and_the_views_agreement():
    close(contrastive(rows((1, 0), (0, 1), (0.8, 0.6), (0.6, 0.8)), labels(0, 1, 0, 1), 0.5).mean(), 0.8707, 1e-3)
    z, other = np.eye(3)[[0, 0, 0]], np.array([[0.96, 0.28, 0], [0.8, 0.6, 0], [0, 1, 0]])
    close(geometry.concentration(np.linalg.norm(z + other, axis=1) / 2, 3), (99.9849, 19.9223, 3.5355), 1e-3)
    close(geometry.view_agreement(z, other), (2, 1, 0.2))


def test_responsibilities():
    found = MIXTURE.responsibilities(np.array([[0.8, 0.6, 0], [0.8, 0.6, 0], [0, 0, 1]]), np.array([1, 0.2, 1]))
    close(found, [(0.0042, 0.7280, 0.2678), (0.0725, 0.5100, 0.4175), (0.1365, 0.4317, 0.4317)], 1e-3)


def test_the_mixtures_update():
    z, shares = np.array([[1, 0, 0], [0.6, 0.8, 0], [0, 1, 0]]), np.array([[1, 8, 1], [1, 4, 5], [1, 1, 8]]) / 10
    found = MIXTURE.towards(geometry.fit_mixture(z, shares), 0.5)
    close(found.means, [(0.9816, 0.1907, 0), (0.1602, 0.9871, 0)], 1e-3)
    close([*found.concentrations, *found.weights, found.background], (8.8066, 10.3709, 0.4968, 0.5032, 0.1393), 1e-3)


def test_the_first_mixture_finds_planted_clusters():
    z = unit(np.eye(16)[np.arange(90) % 3] + np.random.default_rng(0).normal(0, 0.05, (90, 16)))
    found = geometry.initial_mixture(z, 3, seed=0)
    close(np.sort(found.means[:, :3].max(axis=0)), (1, 1, 1), 0.01)
    close(found.weights, [1 / 3] * 3)


def test_scores():
    shares, given = np.array([[9, 1], [8, 2], [1, 9], [1, 9], [2, 8]]) / 10, np.array([0, 0, 0, 1, 1])
    close(template := geometry.class_template(shares, given, 3), [(0.575, 0.425), (0.2667, 0.7333), (0.5, 0.5)], 1e-3)
    close(geometry.template_match(shares, given, template), (0.56, 0.545, 0.44, 0.6867, 0.64), 1e-3)


def test_at_a_site_of_one_class_only_the_support_tells_wrong_labels():
    shares = np.eye(2)[np.arange(20) % 2]
    given = (np.arange(20) < 4).astype(int)  # each cluster has 8 right labels and 2 wrong ones

    close(geometry.template_match(shares, given, geometry.class_template(shares, given, 2)), [0.5] * 20)
    close(geometry.label_support(shares, given, 2), [2.5 / 8.5] * 4 + [1] * 16)


def test_the_loss():
    logits, transition = (
        rows((0.7, 0.2, 0.1), (0.1, 0.8, 0.1)).log(),
        rows((0.9, 0.05, 0.05), (0.3, 0.6, 0.1), (0, 0, 1)),
    )
    close(noise_absorbing_loss(logits, labels(0, 0), rows(0, 1), transition, FedRgSettings()), 3.3723, 1e-3)
    close(noise_absorbing_loss(logits, labels(0, 0), rows(0, 0), transition, FedRgSettings()), 3.3723 - 1.1087, 1e-3)
