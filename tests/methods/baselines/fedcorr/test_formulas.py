import numpy as np
from scipy.special import softmax

from octfl.methods.baselines.fedcorr import client as fedcorr
from octfl.methods.baselines.fedcorr.server import stage_starts
from octfl.methods.common.mixtures import high_group
from tests.methods.worked import close, labels, rows

Z, Y = rows((2, 1, 0)), labels(1)


def test_fedcorr():
    close(fedcorr.intrinsic_dimension(np.array([[0.1, 0.2, 0.4], [0, 0, 0]])), (1.442690, 0.072382))
    close(fedcorr.probability_loss(softmax(Z.numpy(), axis=1), Y.numpy()), 1.217703)
    assert high_group(np.array([2.0, 2.2, 5.0])).tolist() == [False, False, True]
    noise, worst = fedcorr.relabel_candidates(
        np.array([0.60, 0.62, 0.58, 0.61, 0.59, 0.63, 1.40, 1.50, 1.45, 1.35]), 0.5
    )
    assert (noise, worst.tolist()) == (0.4, [7, 8])
    assert (stage_starts(100), stage_starts(5)) == ((5, 55), (2, 4))
    assert [fedcorr.FedCorrSettings(classes=list(names)).threshold() for names in ("ab", "abc")] == [0.75, 0.5]
