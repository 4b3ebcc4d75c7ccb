"""Converting between Gaussian noise and (ε, δ), with Opacus's accountant for Gaussian differential privacy.

Noise is given as σ, its standard deviation for a sum that one patient can move by a length of at most 1. Such a sum
is exactly 1/σ-GDP (Dong, Roth and Su, arXiv 1905.02383). Nothing is subsampled, so nothing is approximated.
"""

import logging
import math
from collections.abc import Iterable
from functools import cache
from types import ModuleType

from octfl.common.startup import importing

DELTA = 1e-5
"""The δ of a site's budget, and of a run that names none."""
_HIGHEST_EPSILON = 500  # Opacus searches no further


@cache
def _accountant() -> ModuleType:
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)  # or Opacus would set up the whole program's logging
    try:
        with importing():
            from opacus.accountants.analysis import gdp
    finally:
        logging.root.removeHandler(placeholder)
    return gdp


@cache
def sigma_for(epsilon: float, delta: float) -> float:
    """The least noise that gives (ε, δ): the analytic Gaussian mechanism of Balle and Wang (arXiv 1805.06530)."""
    from scipy.optimize import brentq

    return 1 / brentq(lambda mu: _accountant().delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-6, 100, xtol=1e-15)


def epsilon_of(sigmas: Iterable[float], delta: float) -> float:
    """The ε of several noised sums together, even if each depends on those before. Past 500 it is given as infinite.

    They are exactly one noised sum whose 1/σ² is the sum of theirs.
    """
    mu = math.hypot(*(1 / sigma for sigma in sigmas))
    if not mu or _accountant().delta_eps_mu(eps=0, mu=mu) <= delta:
        return 0.0
    if _accountant().delta_eps_mu(eps=_HIGHEST_EPSILON, mu=mu) > delta:
        return math.inf
    return float(_accountant().eps_from_mu(mu=mu, delta=delta))


def epsilon_against_a_site(epsilon: float, delta: float, sharers: int) -> float:
    """The weaker ε against one of the sites that share the noise, which can subtract its own part."""
    if sharers == 1:
        return epsilon
    return epsilon_of([sigma_for(epsilon, delta) * (1 - 1 / sharers) ** 0.5], delta)
