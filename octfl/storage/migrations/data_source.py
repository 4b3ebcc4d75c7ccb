"""Upgrades of a site's `data.json`, which says where its scans are and how they were read."""

from typing import Any


def add_reading_options(source: dict[str, Any]) -> dict[str, Any]:
    """Upgrade format 1 to 2. Release 0.1.0 recorded no reading option but the crop."""
    if "reading" in source:
        return source
    return source | {"reading": {"crop": source.get("crop")}, "reading_is_partial": True}


def name_the_unlabelled(source: dict[str, Any]) -> dict[str, Any]:
    """Upgrade format 2 to 3. Under `spellings`, null meant what `unlabelled` means now."""
    spellings = source["reading"].get("spellings")
    if not spellings:
        return source
    named = {label: target or "unlabelled" for label, target in spellings.items()}
    return source | {"reading": source["reading"] | {"spellings": named}}
