"""Upgrades of a site's `index.json`, which leads from scan ids back to files."""

from typing import Any


def add_eye_visit_and_device(index: dict[str, Any]) -> dict[str, Any]:
    """Upgrade format 1 to 2. All three are unknown until the next run."""
    return index | {"scans": {scan: [*row, None, None, None] for scan, row in index["scans"].items()}}
