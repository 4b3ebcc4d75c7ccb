"""The order of a site's scans in a run. Saved state has a row for each scan, so a renamed folder must not change it."""

from collections.abc import Sequence
from pathlib import Path

from octfl.audit.identity import register
from octfl.data.records import Scan
from octfl.storage.files import read_mapping, write_json
from octfl.storage.versions import Version


def in_order_of_run(state: Path, site: str, run: str, scans: Sequence[Scan]) -> list[Scan]:
    """The scans in the order that they had when the run first opened. If the set has changed, it is not reordered."""
    path = state / "runs" / run / "order.json"
    ids = register(state, site, scans)
    if not path.exists():
        write_json(path, {"scans": ids}, Version.SCAN_ORDER)
        return list(scans)
    first = read_mapping(path, Version.SCAN_ORDER)["scans"]
    by_id = dict(zip(ids, scans, strict=True))
    return [by_id[scan] for scan in first] if by_id.keys() == set(first) else list(scans)
