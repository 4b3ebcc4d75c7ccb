import numpy as np
import torch

from octfl.federation.protocol.statistics import Aggregate
from octfl.methods.common.class_means import pooled_means
from octfl.methods.published import fedgrc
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
