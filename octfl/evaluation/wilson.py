"""Wilson's interval. It is apart from `intervals` so that the review page can start without SciPy."""

import math

Z = 1.959964


def wilson(share: float, n: float) -> tuple[float, float]:
    """Compute the 95% score interval of a share of `n` independent trials."""
    centre = share + Z**2 / (2 * n)
    margin = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    divisor = 1 + Z**2 / n
    return max(0, (centre - margin) / divisor), min(1, (centre + margin) / divisor)
