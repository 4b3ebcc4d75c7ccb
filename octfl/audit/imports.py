"""Comparing the scans that a site holds now with those that its log last recorded."""

from collections.abc import Iterator, Mapping

from octfl.audit.entries import Draft
from octfl.audit.ledger import Ledger, Source


def import_drafts(logged: Ledger, sources: Mapping[str, Source]) -> Iterator[Draft]:
    """Yield an `import` for each scan that is new or has changed, and a `remove` for each that is gone."""
    for scan, source in sources.items():
        earlier = logged.imported.get(scan)
        if earlier != source:
            same_pixels = logged.images.get(scan, source.image) == source.image
            detail = {} if same_pixels else {"pixels_changed": True}
            old = earlier.label if earlier else None
            yield Draft("import", scan=scan, image=source.image, old=old, new=source.label, detail=detail)
    for scan, source in logged.imported.items():
        if scan not in sources:
            yield Draft("remove", scan=scan, image=source.image, old=source.label)


def import_warnings(logged: Ledger, sources: Mapping[str, Source]) -> Iterator[str]:
    """Warn of source labels that have changed, and of decisions that the changes affect."""
    before = logged.imported
    common = before.keys() & sources.keys()
    relabelled = {scan for scan in common if before[scan].label != sources[scan].label}
    same_pixels = {scan for scan in common if before[scan].image == sources[scan].image}
    decided = logged.decisions.keys() & before.keys()
    lost = decided - same_pixels
    outranked = decided & same_pixels & relabelled
    if relabelled:
        yield f"{len(relabelled)} source labels have changed since the last run. The log records each."
    if lost:
        yield f"{len(lost)} of people's decisions lost their scan, which is gone or changed."
    if outranked:
        yield f"{len(outranked)} of the changed source labels are outranked by a person's decision."
