"""Wilson's interval. It is apart from `intervals` so that the review page can start without SciPy."""

import math

Z = 1.959964


def wilson(share: float, n: float) -> tuple[float, float]:
    """Compute the 95% score interval of a share of `n` independent trials."""
    centre, half = share + Z**2 / (2 * n), Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    return max(0, (centre - half) / (1 + Z**2 / n)), min(1, (centre + half) / (1 + Z**2 / n))
