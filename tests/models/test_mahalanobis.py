import numpy as np

from octfl.models import mahalanobis
from tests.methods.worked import close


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
