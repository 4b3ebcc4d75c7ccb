import numpy as np
import torch

from octfl.federation.protocol.statistics import Aggregate
from octfl.methods.published.cafedcl.client import (
    Prototype,
    class_confidence,
    prototype_regularisers,
    smoothed_log_prior,
)
from octfl.methods.published.cafedcl.generator import tail_classes
from octfl.methods.published.cafedcl.server import merge_prototypes, shares_by_confidence, simplex
from octfl.methods.settings import CafedclSettings
from octfl.models.heads import PrototypeHead
from octfl.training.losses import cross_entropy
from tests.methods.worked import close, labels, rows

SETTINGS = CafedclSettings()


def prototype(count, uncertainty=0, direction=(1, 0)):
    mean = Aggregate(count=count, values=np.array(direction, dtype=float))
    return Prototype(
        count=count, direction=mean, confidence=class_confidence(count, uncertainty, SETTINGS), synthetic=0
    )


def test_confidence_and_the_shared_prototype():
    reports = [prototype(96, 0.1), prototype(8, 0.6, (0, 1)), prototype(32, 0.3, (0.6, 0.8))]
    close([report.confidence for report in reports], (0.678628, 0.109762, 0.370409))
    close(class_confidence(8, 0, SETTINGS, synthetic_count=20, quality=0.5), 0.238095)
    old = np.array([0.0, 1])
    close(np.hstack(merge_prototypes(old, reports, 0.5)), (0.542701, 0.839926, 0.819876))
    close(merge_prototypes(old, reports, 0)[0], (0.911658, 0.410951))
    close(np.hstack(merge_prototypes(old, [], 0.5)), (0, 1, 0))
    close(merge_prototypes(old, [prototype(9, 0, (0, -1))], 0.5)[0], (0, -1))


def test_a_small_site_weighs_more_than_by_size_and_one_without_a_class_nothing():
    sites = {"a": {0: prototype(960), 1: prototype(96)}, "b": {0: prototype(32), 1: prototype(18)}, "c": {}}
    close(list(shares_by_confidence(sites).values()), (0.666375, 0.333625))


def test_the_loss_and_the_prediction():
    head = PrototypeHead(2, 2, 2)
    head.load_state_dict(
        {"projection.weight": 3 * torch.eye(2), "projection.bias": torch.zeros(2), "prototypes": 10 * torch.eye(2)}
    )
    logits = head(torch.tensor([[0.6, 0.8]] * 2))
    close(
        cross_entropy(logits + torch.tensor(smoothed_log_prior(np.array([89, 9]))), labels(0, 1)), (0.599389, 0.796614)
    )
    close(logits.softmax(dim=1)[0, 1], 0.880797)


def test_the_regularisers():
    shared, units = rows((1, 0), (0.6, 0.8), (-1, 0)).float(), rows((0.8, 0.6), (0.8, 0.6), (0, 1)).float()
    close(torch.stack(prototype_regularisers(units, labels(0, 0, 1), shared, rows(0.5, 1, 1), 1)), (0.1, 0.257157))
    close(torch.stack(prototype_regularisers(units, labels(0, 1, 2), shared, rows(0.5, 1, 1), 1)), (0, 0))


def test_the_start_and_the_tail():
    close(simplex(4, 6) @ simplex(4, 6).T, np.eye(4) * 4 / 3 - 1 / 3)
    assert tail_classes(np.array([100, 20, 19, 4]), min_count=5).tolist() == [2]
