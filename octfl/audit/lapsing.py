"""Comparing a run's edits and decisions with the site's data as it is now, which may have changed since."""

import math
from pathlib import Path

from octfl.audit.identity import can_read_again, recorded_caches, recorded_reading, recorded_source
from octfl.audit.ledger import Ledger
from octfl.audit.withdrawn import read_withdrawn
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import fold
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading
from octfl.data.records import Inventory, Scan


def read_again(state: Path, folder: Path, given: Reading) -> tuple[Inventory, Cache]:
    """Read the data folder as the latest job did, but for the `given` options. Withdrawn patients are still in it."""
    cache = Cache(next(iter(recorded_caches(state)), user_cache()), math.inf)  # the limit is for jobs to apply
    return take_inventory(folder, cache, reading=given.over(recorded_reading(state))), cache


def present_scans(state: Path) -> list[Scan] | None:
    """List the site's scans as they are now, without withdrawn patients'. None if the data cannot be read again."""
    folder, _ = recorded_source(state)
    if not folder or not can_read_again(state):
        return None
    try:
        as_read, cache = read_again(state, folder, Reading())
        return read_withdrawn(state).leave_out(as_read, cache).scans
    except (InputError, OSError) as error:
        log.warning("These are the run's labels. They could not be compared with the files as they are now: %s", error)
        return None


def source_label_changed(ledger: Ledger, scan: str, present: Scan) -> bool:
    """Tell whether the site now records another label than the run saw."""
    return fold(present.label or "") != fold(ledger.sources[scan].label or "")


def has_lapsed(ledger: Ledger, scan: str, present: Scan) -> bool:
    """Tell whether the edit or decision on `scan` no longer holds for `present`, which has taken its place.

    Both lapse with the picture. An edit also lapses with the source label, which a person's decision outranks.
    """
    if present.pixel_hash != ledger.sources[scan].image:
        return True
    return ledger.origin(scan) == "method" and source_label_changed(ledger, scan, present)
