"""Scans whose label says not to use them: those that `spellings` maps to null, and those marked as ungradable."""

from collections.abc import Iterable

from octfl.common.errors import InputError
from octfl.common.text import counted, some
from octfl.data.grouping import distinct
from octfl.data.labels.classes import ClassNames
from octfl.data.labels.vocabulary import is_ungradable
from octfl.data.readers.findings import FileKind
from octfl.data.records import Inventory, LeftOut, Scan


def _leave_out(inventory: Inventory, scans: list[Scan]) -> None:
    """Take scans out of the inventory. The other frames of a file keep their numbers."""
    places = {(scan.file, scan.frame) for scan in scans}
    inventory.excluded = scans
    inventory.scans = [scan for scan in inventory.scans if (scan.file, scan.frame) not in places]
    loaded = {scan.file for scan in inventory.scans}
    for file in distinct(scan.file for scan in scans if scan.file not in loaded):
        inventory.left_out.append(LeftOut(file, "'spellings' maps its label to null", kind=FileKind.EXCLUDED_BY_OPTION))
        del inventory.frames[file]
    for row, groups in list(inventory.scans_of_rows.items()):
        kept = [group for group in groups if (group[0].file, group[0].frame) not in places]
        if kept:
            inventory.scans_of_rows[row] = kept
        else:
            del inventory.scans_of_rows[row]


def apply_exclusions(inventory: Inventory, names: ClassNames, labelled: Iterable[tuple[set[str], list[Scan]]]) -> None:
    """Leave out or mark the scans that got no label. `labelled` has each group's written labels and its scans."""
    left_out: list[Scan] = []
    causes: set[str] = set()
    for words, scans in labelled:
        if scans[0].label:
            continue
        nulls = set(filter(names.leaves_out, words))
        if nulls:
            left_out += scans
            causes |= nulls
        elif any(is_ungradable(word) and not names.is_listed(word) for word in words):
            for scan in scans:
                scan.ungradable = True
    if not left_out:
        return
    shown = some([f"'{word}'" for word in sorted(causes)])
    if len(left_out) == len(inventory.scans):
        raise InputError(
            f"'spellings' maps every label in {inventory.folder} to null ({shown}), which leaves no scan. To keep "
            "scans without their label, map it to 'unlabelled'."
        )
    _leave_out(inventory, left_out)
    inventory.notes.append(f"Left out {counted(len(left_out), 'scan')}, since 'spellings' maps {shown} to null.")
