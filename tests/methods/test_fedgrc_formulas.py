import numpy as np
import torch

from octfl.federation.client.gate import Aggregate
from octfl.federation.personalization.scores import floor, site_scores, worst_quarter
from octfl.methods import fedgrc
from octfl.methods.common.class_means import pooled_means
from octfl.models import mahalanobis
from octfl.training.losses import contrastive
from tests.methods.worked import close, labels, rows


def test_losses():
    close(contrastive(rows((1, 0), (0.6, 0.8), (0, 1), (-0.6, 0.8)), labels(0, 0, 1, 1), 0.5).mean(), 0.642893)
    close(fedgrc.direction_loss(rows((0.6, 0.8)), labels(0), rows((1, 0), (0, 1), (0, 0))), 2.127223)
    close(fedgrc.length_loss(rows([1], [4]), rows([0], [0]), torch.tensor([True, True])).mean(), 0.960906)
    close(fedgrc.length_loss(rows([1e-4], [4]), rows([0], [0]), torch.tensor([True, False])), (0, 0))


def test_references_blend_but_a_first_report_is_taken_whole_and_a_missing_class_stays():
    def pooled(*values):
        means = [Aggregate(count=n, values=np.array(v)) for n, v in zip((30, 10), values, strict=True)]
        return pooled_means({0: mean, 1: mean} for mean in means)

    old = fedgrc.ClassReferences(
        directions=np.eye(2)[[0, 0, 0]], lengths=np.ones((3, 1)), seen=np.array([True, False, True])
    )
    new = old.updated(pooled([0, 0.8], [0.8, 0]), pooled([2.0], [4.0]))
    close(new.directions, [(0.811242, 0.584710), (0.316228, 0.948683), (1, 0)])
    close(new.lengths, (1.75, 2.5, 1))
    assert new.seen.all()


def test_the_shared_and_the_personal_head():
    first, second = {0: (2, np.array([1.0, 0])), 1: (2, np.array([4.0, 2]))}, {0: (2, np.array([3.0, 2]))}
    pooled = mahalanobis.pool([first, second], np.diag([4.0, 2]), classes=3)
    close(pooled[2], np.array([[8, 4], [4, 6]]) / 6)
    close(mahalanobis.stage_scales(*pooled, (1, 1)), (3.055050, 1.732051))
    geometry = mahalanobis.class_gaussians(*pooled, np.ones(2), ridge=0.1)
    shared, personal = geometry.head(), geometry.head(second, halfway=2)
    close(shared["discriminants"][:2], [(1.333649, 0.099314), (2.667297, 0.198629)])
    scores = [head["discriminants"] @ (3.15, 1.5) + head["offsets"] for head in (shared, personal)]
    close([row[:2] for row in scores], [(2.966659, 3.166706), (3.222393, 3.166706)])
    assert scores[0][2] < -1e6


def test_floors():
    sites = [(0.9, 0.4, 0.6), (0.8, None, 0.7), (0.5, 0.6, 0.9), (0.95, 0.2, 0.3), (0.7, None, 0.65)]
    close(floors := [floor(site) for site in sites], (0.4, 0.7, 0.5, 0.2, 0.65))
    close(worst_quarter(floors), 0.3)


def test_local_unseen_and_rare():
    test = np.diag([9, 8, 6, 2]) + np.roll(np.diag([1, 2, 4, 8]), 1, axis=1)
    found = site_scores(np.diag([3, 0, 0, 0]) + np.eye(4, k=3), test, {0: 50, 1: 7, 2: 9})
    close([found[name] for name in ("local", "global", "unseen", "rare", "floor")], (0.75, 0.625, 0.2, 0.7, 0.2))
