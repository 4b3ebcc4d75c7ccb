"""Upgrades of a site's `data.json`, which says where its scans are and how they were read."""

from typing import Any


def add_reading_options(source: dict[str, Any]) -> dict[str, Any]:
    """Upgrade format 1 to 2. Release 0.1.0 recorded no reading option but the crop."""
    if "reading" in source:
        return source
    return source | {"reading": {"crop": source.get("crop")}, "reading_is_partial": True}
