import numpy as np
import pytest

from octfl.methods.common.mixtures import fit_two_gaussians, high_group
from tests.methods.worked import close


@pytest.mark.parametrize("values", [[1, 2], [3, 3, 3, 3], [[], [], []]])
def test_too_few_or_equal_values_have_no_split(values):
    assert high_group(np.array(values, dtype=float)) is None


def test_the_mixture_without_randomness():
    found = fit_two_gaussians(np.array([0.1, 0.12, 0.15, 0.18, 0.2, 0.22, 0.8, 0.9]))
    close([*found.means, *found.weights], (0.0771, 0.9375, 0.75, 0.25), 1e-3)
    assert (found.low_posterior() <= 0.5).tolist() == [False] * 6 + [True] * 2
    assert (np.diff(found.low_posterior(np.linspace(-5, 5, 99))) <= 0).all()
    assert fit_two_gaussians(np.ones(9)) is fit_two_gaussians(np.array([0, np.nan, 1])) is None
