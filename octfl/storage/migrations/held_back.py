"""The split of a run of release 0.1.0 or 0.2.0, which stored none, and drew it afresh whenever the run opened."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from octfl.common.seeds import stream
from octfl.common.text import natural


def in_order_of_release(run_folder: Path, files: dict[str, tuple[str, int] | None]) -> list[str]:
    """Order a run's scan ids, given each one's file and frame if known. 0.2.0 stored the order; 0.1.0 went by path."""
    stored = run_folder / "order.json"
    if stored.exists():
        return list(json.loads(stored.read_text())["scans"])
    places = {scan: place for scan, place in files.items() if place}
    if len(places) < len(files):
        return list(files)  # the order of their import
    return sorted(places, key=lambda scan: (natural(places[scan][0]), places[scan][1]))


def volumes_of_release(files: dict[str, tuple[str, int] | None], cases: dict[str, list[str]]) -> dict[str, str]:
    """Name what kept each scan together with others, patients aside: its case, or else a file of several frames."""
    frames = Counter(place[0] for place in files.values() if place)
    by_file = {scan: place[0] for scan, place in files.items() if place and frames[place[0]] > 1}
    by_file = {scan: file for scan, file in by_file.items() if not file.endswith(".npz")}  # OCTMNIST's are unrelated
    return by_file | {scan: case for case, slices in cases.items() for scan in slices}


def drawn_by_release(groups: np.ndarray, share: float, seed: int, site: str) -> np.ndarray:
    """Mark the held-back scans, (N,), given each scan's patient group, numbered in the order of the run's scans."""
    order = stream(seed, site, "holdback").permutation(groups.max() + 1)
    return np.isin(groups, order[: round(share * len(order))])
