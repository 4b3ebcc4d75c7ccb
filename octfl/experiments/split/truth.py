"""`truth.csv`, and scoring a run's edits against it. Nothing else reads that file."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mode
from typing import Any

from octfl.audit.identity import read_cases, read_index
from octfl.audit.views import export_labels
from octfl.common.progress import log
from octfl.common.text import plain_cell
from octfl.storage.files import save_csv

_FILE = "truth.csv"
_COLUMNS = ("site", "file", "frame", "true_label")
_Labels = tuple[str | None, str | None, str]


def write_truth(federation: Path, rows: Iterable[tuple[str, str, int, str]]) -> None:
    """Store the true label of every site's scans."""
    save_csv(federation / _FILE, [_COLUMNS, *rows])


def read_truth(federation: Path) -> dict[tuple[str, str, int], str]:
    """True labels by site, file and frame. Empty if the federation has no usable `truth.csv`."""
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


def score_labels(by_site: Mapping[str, Sequence[_Labels]]) -> dict[str, Any]:
    """Score each site's (source, final, true) labels. A site with any wrong source label counts as noisy."""
    noisy = [site for site, rows in by_site.items() if any(source != true for source, _, true in rows)]
    rows = [row for site_rows in by_site.values() for row in site_rows]
    wrong = [final == true for source, final, true in rows if source != true]
    edited = [final == true for source, final, true in rows if final != source]
    right = [final != true for site in noisy for source, final, true in by_site[site] if source == true]
    return {
        "noisy_sites": noisy,
        "wrong": len(wrong),
        "corrected": sum(wrong),
        "recovery": sum(wrong) / len(wrong) if wrong else None,
        "precision": sum(edited) / len(edited) if edited else None,
        "false_corrections": sum(right) / len(right) if right else None,
    }


def _labels_by_case(state: Path, site: str, truth: Mapping[tuple[str, str, int], str]) -> list[_Labels]:
    """Each case's labels. Where a method has changed only some of its slices, those that most of them have."""
    rows = export_labels(state)
    index, cases = (read_index(state), read_cases(state)) if rows else ({}, {})
    case_of = {tuple(index[scan][:2]): case for case, slices in cases.items() for scan in slices}
    found: dict[object, list[_Labels]] = defaultdict(list)
    for row in rows:
        if (true := truth.get((site, row.file, row.frame))) is not None and row.original_label is not None:
            place = row.file, row.frame
            found[case_of.get(place, place)].append((row.original_label, row.label, true))
    return [mode(slices) for slices in found.values()]


def score_run(federation: Path, run: Path, sites: Iterable[str]) -> dict[str, Any] | None:
    """Score a simulation's final labels, each case once, or return None if their truth is not known."""
    truth = read_truth(federation)
    by_site = {site: _labels_by_case(run / "sites" / site, site, truth) for site in (sites if truth else ())}
    return score_labels(by_site) if any(by_site.values()) else None
