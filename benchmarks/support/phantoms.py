"""Federations of synthetic scans."""

from pathlib import Path

import octfl
from octfl.data.phantoms import CLASSES, write_phantoms


def phantom_federation(scratch: Path, scans: int, sites: int) -> Path:
    """Write even sites of phantoms with right labels, and no test set."""
    federation = scratch / "phantom-sites"
    write_phantoms(scratch / "phantoms", scans // len(CLASSES), seed=1)
    octfl.split_data(scratch / "phantoms", out=federation, sites=sites, alpha=1000, noisy_share=0, test_share=0)
    return federation
