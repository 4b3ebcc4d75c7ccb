import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from octfl.federation.privacy.accounting import epsilon_against_a_site, epsilon_of, sigma_for
from octfl.federation.privacy.noise import noised
from octfl.methods.concord.private.descent import SHARES, STEPS


@pytest.mark.parametrize(("epsilon", "sigma"), [(1, 3.7306), (3, 1.3906), (8, 0.6002)])
def test_the_noise_meets_balle_and_wangs_condition_exactly(epsilon, sigma):
    found = sigma_for(epsilon, 1e-5)

    a, b = 1 / (2 * found), epsilon * found
    assert stats.norm.cdf(a - b) - np.exp(epsilon) * stats.norm.cdf(-a - b) == pytest.approx(1e-5)
    assert found == pytest.approx(sigma, abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_accountant_that_composes_the_releases_one_by_one_finds_the_same_epsilon():
    sigma = sigma_for(3, 1e-5)
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(sigma / share**0.5, 1, STEPS if name == "gradient" else 1) for name, share in SHARES.items()]
    assert accountant.get_epsilon(1e-5, eps_error=0.02) == pytest.approx(3.02, abs=0.02)  # it gives an upper bound

    accountant.history.append((2, 1, 1))
    assert accountant.get_epsilon(1e-5, eps_error=0.02) == pytest.approx(epsilon_of([sigma, 2], 1e-5) + 0.02, abs=0.02)


@pytest.mark.parametrize("epsilon", [0.01, 200])
@pytest.mark.parametrize("delta", [1e-12, 0.01])
def test_the_ends_of_the_settings_ranges_convert_both_ways(epsilon, delta):
    assert epsilon_of([sigma_for(epsilon, delta)], delta) == pytest.approx(epsilon)
    assert epsilon < epsilon_against_a_site(epsilon, delta, 3) < math.inf


def test_spending_too_small_or_large_to_search_for_is_still_given():
    assert (epsilon_of([1e6], 1e-5), epsilon_of([sigma_for(200, 1e-5)] * 9, 1e-5)) == (0, math.inf)


@pytest.mark.slow
def test_the_accountant_leaves_a_programs_logging_alone():
    code = "import logging, octfl.federation.privacy.accounting as a"
    code += "; a.sigma_for(1, 1e-5); assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_of_four_sites_faces_three_quarters_of_the_variance():
    weaker = epsilon_against_a_site(8, 1e-5, 4)

    assert sigma_for(weaker, 1e-5) ** 2 == pytest.approx(0.75 * sigma_for(8, 1e-5) ** 2)
    assert (epsilon_against_a_site(8, 1e-5, 1), epsilon_of([], 1e-5)) == (8, 0)


def test_noise_is_normal_with_the_spread_asked_for_and_never_repeats():
    values = np.arange(200_000.0).reshape(400, 500)

    first, second = ((noised(values, 2.5) - values).ravel() / 2.5 for _ in range(2))

    # Each margin is over six standard errors.
    assert (first.mean(), first.std()) == (pytest.approx(0, abs=0.015), pytest.approx(1, abs=0.01))
    assert stats.kstest(first, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.015
