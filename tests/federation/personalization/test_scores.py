import numpy as np

from octfl.federation.personalization.scores import floor, site_scores, worst_quarter
from tests.methods.worked import close


def test_floors():
    sites = [(0.9, 0.4, 0.6), (0.8, None, 0.7), (0.5, 0.6, 0.9), (0.95, 0.2, 0.3), (0.7, None, 0.65)]
    close(floors := [floor(site) for site in sites], (0.4, 0.7, 0.5, 0.2, 0.65))
    close(worst_quarter(floors), 0.3)


def test_local_unseen_and_rare():
    test = np.diag([9, 8, 6, 2]) + np.roll(np.diag([1, 2, 4, 8]), 1, axis=1)
    found = site_scores(np.diag([3, 0, 0, 0]) + np.eye(4, k=3), test, {0: 50, 1: 7, 2: 9})
    close([found[name] for name in ("local", "global", "unseen", "rare", "floor")], (0.75, 0.625, 0.2, 0.7, 0.2))
