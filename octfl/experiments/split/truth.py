"""`truth.csv`, and scoring a run's edits against it. Nothing else reads that file."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mode
from typing import Any

from octfl.audit.identity import read_cases, read_index
from octfl.audit.ledger import find_run
from octfl.audit.views import export_labels
from octfl.common.progress import log
from octfl.common.text import plain_cell
from octfl.data.class_map import ClassMap
from octfl.storage.files import save_csv

_FILE = "truth.csv"
_COLUMNS = ("site", "file", "frame", "true_label")
_Labels = tuple[str | None, str | None, str]
"""The source label, the final label and the true label of a scan or case."""


def write_truth(federation: Path, rows: Iterable[tuple[str, str, int, str]]) -> None:
    """Store the true label of every site's scans."""
    save_csv(federation / _FILE, [_COLUMNS, *rows])


def read_truth(federation: Path) -> dict[tuple[str, str, int], str]:
    """Read the true labels by site, file and frame. There are none if the federation has no usable `truth.csv`."""
    try:
        with (federation / _FILE).open(encoding="utf-8-sig", newline="") as file:
            rows = [[plain_cell(row[name]) for name in _COLUMNS] for row in csv.DictReader(file, restval="")]
        return {(site, file, int(frame)): label for site, file, frame, label in rows}
    except FileNotFoundError:
        return {}
    except (KeyError, ValueError, csv.Error):
        log.warning(
            "%s is not UTF-8 CSV with the columns %s, so edits are not scored.", federation / _FILE, ",".join(_COLUMNS)
        )
        return {}


def _share(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None


def score_labels(by_site: Mapping[str, Sequence[_Labels]]) -> dict[str, Any]:
    """Score each site's (source, final, true) labels. A site with any wrong source label counts as noisy."""
    noisy_sites = [site for site, rows in by_site.items() if any(source != true for source, _, true in rows)]
    everywhere = [row for rows in by_site.values() for row in rows]
    at_noisy_sites = [row for site in noisy_sites for row in by_site[site]]
    corrected = [final == true for source, final, true in everywhere if source != true]
    return {
        "noisy_sites": noisy_sites,
        "wrong": len(corrected),
        "corrected": sum(corrected),
        "recovery": _share(corrected),
        "precision": _share([final == true for source, final, true in everywhere if final != source]),
        "false_corrections": _share([final != true for source, final, true in at_noisy_sites if source == true]),
    }


def _in_classes(label: str | None, true: str, class_map: ClassMap) -> str | None:
    """Give a label's class. A coarse label that allows the true class is right."""
    if label and true in class_map.classes_of(label):
        return true
    return class_map.class_of(label) or label


def _labels_by_case(
    state: Path, site: str, truth: Mapping[tuple[str, str, int], str], class_map: ClassMap
) -> list[_Labels]:
    """List each case's labels. Where a method has changed only some slices, the majority counts."""
    rows = export_labels(state, run=find_run(state, None))
    if not rows:
        return []
    index = read_index(state)
    case_of = {index[scan].place: case for case, slices in read_cases(state).items() for scan in slices}
    by_case: dict[object, list[_Labels]] = defaultdict(list)
    for row in rows:
        true = class_map.class_of(truth.get((site, row.file, row.frame)))
        if true is not None and row.original_label is not None and class_map.classes_of(row.original_label):
            place = row.file, row.frame
            source = _in_classes(row.original_label, true, class_map)
            by_case[case_of.get(place, place)].append((source, _in_classes(row.label, true, class_map), true))
    return [mode(slices) for slices in by_case.values()]


def score_run(
    federation: Path, run: Path, sites: Iterable[str], class_map: ClassMap | None = None
) -> dict[str, Any] | None:
    """Score a simulation's final labels, each case once, or return None if their truth is not known."""
    truth = read_truth(federation)
    if not truth:
        return None
    by_site = {site: _labels_by_case(run / "sites" / site, site, truth, class_map or ClassMap()) for site in sites}
    return score_labels(by_site) if any(by_site.values()) else None
