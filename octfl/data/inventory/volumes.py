"""Finishing the volumes of an inventory: one eye to each, and a position for each slice."""

from collections.abc import Mapping

from octfl.data.grouping import group_by
from octfl.data.readers.frame import Metadata
from octfl.data.readers.geometry import positions
from octfl.data.records import Scan


def _by_volume(scans: list[Scan]) -> list[list[Scan]]:
    slices = [scan for scan in scans if scan.volume]
    return list(group_by(slices, lambda scan: scan.volume).values())


def finish_volumes(scans: list[Scan], metadata: Mapping[tuple[str, int], Metadata]) -> None:
    """Split each volume that holds both eyes into `NAME#R` and `NAME#L`, and give each slice its position."""
    for slices in _by_volume(scans):
        if {scan.eye for scan in slices} >= {"R", "L"}:
            for scan in slices:
                if scan.eye:
                    scan.volume = f"{scan.volume}#{scan.eye}"
    for slices in _by_volume(scans):
        frames = [metadata[scan.file, scan.frame] for scan in slices]
        for scan, position in zip(slices, positions(frames), strict=True):
            scan.position = position
