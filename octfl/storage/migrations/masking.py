"""The coordinator's record of a run's masked sums."""

from typing import Any


def drop_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held the sites' public keys, which each site sends again in its greeting."""
    return {name: value for name, value in record.items() if name != "keys"}
