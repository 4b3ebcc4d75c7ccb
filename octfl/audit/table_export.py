"""`octfl labels export --table`: the site's own label table, with the labels in force in new columns."""

import io
import re
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from octfl.audit.identity import identify, recorded_source, scan_id
from octfl.audit.lapsing import has_lapsed, read_again, source_label_changed
from octfl.audit.ledger import Ledger, find_run
from octfl.audit.log import read_log, require_log
from octfl.audit.reviewer_entries import ReviewerEntries
from octfl.audit.withdrawn import Withdrawn, read_withdrawn
from octfl.audit.workbook_copy import copy_of_workbook, new_workbook
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, plain_cell, some
from octfl.data.cache.store import Cache
from octfl.data.labels.classes import ClassNames
from octfl.data.labels.table import Table, read_table
from octfl.data.options import Reading, given_reading
from octfl.data.records import Inventory, Scan
from octfl.storage.files import require_outside, write_atomic, write_csv

_COLUMNS = ("reviewed_label", "label_source", "decided_by", "decided_at", "review_note")
_LEFT_OUT = "Left out of training"
_SUFFIXES = {None: "", "R": "_od", "L": "_os"}
_NUMBER = re.compile(r"[+-][0-9]*[.,]?[0-9]+")
Additions = dict[tuple[int, int], str]
"""New cells, by row number from 1 and column from 0."""
_SOURCES_BY_PRIORITY = ("original", "method", "reviewer")


class _Outcome(NamedTuple):
    """A scan's label in force, the kind of its source, who set it when, and whether the source has changed since."""

    label: str | None
    source: str
    by: str = ""
    time: str = ""
    source_changed: bool = False


def _outcomes(state: Path, run: str | None, scans: list[Scan]) -> dict[tuple[str, int], _Outcome]:
    """Find, by file and frame, each of the site's present `scans` whose label a person or a method has set.

    An edit or a decision lapses if it was about another picture. So does an edit whose source label has changed.
    """
    ledger = Ledger(find_run(state, run))
    reviews = ReviewerEntries()
    edits = {}
    for entry in read_log(state):
        ledger.apply(entry)
        reviews.apply(entry)
        if entry["action"] == "edit" and entry["run"] == ledger.run:
            edits[entry["scan"]] = entry
    found = {}
    for scan, present in zip(identify(state, scans), scans, strict=True):
        source = ledger.origin(scan)
        if source == "original" or scan not in ledger.sources or has_lapsed(ledger, scan, present):
            continue
        entry = edits[scan] if source == "method" else reviews.decisions[scan][-1]
        source_changed = source_label_changed(ledger, scan, present)
        to_the_second = entry["time"][:19] + "Z"
        outcome = _Outcome(ledger.label(scan), source, entry["actor"], to_the_second, source_changed)
        found[present.file, present.frame] = outcome
    return found


def _cells(scans: list[Scan], outcomes: dict[tuple[str, int], _Outcome]) -> list[str]:
    """Fill one row's new cells. Where its scans no longer share a label, the note counts them instead."""
    own = [outcomes.get((scan.file, scan.frame)) or _Outcome(scan.label, "original") for scan in scans]
    changed = [outcome for outcome in own if outcome.source != "original"]
    labels = Counter(outcome.label for outcome in own)
    label = own[0].label
    note = ""
    if len(labels) > 1:
        label = None
        note = "Its scans differ: " + ", ".join(f"{name or 'no label'} {count}" for name, count in labels.most_common())
    elif changed and label is None:
        note = _LEFT_OUT
    elif any(outcome.source_changed for outcome in changed) and label != scans[0].label:
        note = "The recorded label has changed since this decision"
    elif 0 < len(changed) < len(own):
        note = f"Decided for {len(changed)} of {len(own)} scans"
    source = max((outcome.source for outcome in own), key=_SOURCES_BY_PRIORITY.index)
    people = "; ".join(dict.fromkeys(outcome.by for outcome in changed))
    time = max((outcome.time for outcome in changed), default="")
    return [label or "", source, people, time, note]


def _additions(table: Table, inventory: Inventory, outcomes: dict[tuple[str, int], _Outcome]) -> Additions:
    """Place the new cells after the table's own, or over those of an earlier export."""
    header = list(table.header.cells)
    widest_row = max((len(row) for _, row in table.cells()), default=0)
    header += [""] * (widest_row - len(header))
    added: Additions = {}
    places = {}
    for side in table.header.by_eye or [None]:
        names = [name + _SUFFIXES[side] for name in _COLUMNS]
        header += [name for name in names if name not in header]
        places[side] = [header.index(name) for name in names]
        added |= {(table.top, place): name for place, name in zip(places[side], names, strict=True)}
    known: dict[tuple[int, ...], list[str]] = {}
    class_names = ClassNames((), Reading.model_validate(inventory.options))
    for row in table.rows:
        groups = inventory.scans_of_rows.get((row.number, row.side), [])
        key = tuple(map(id, groups))  # repeated rows share their groups
        if groups and key not in known:
            known[key] = _cells([scan for group in groups for scan in group], outcomes)
        cells = known[key] if groups else [""] * len(_COLUMNS)
        if not groups and row.label and class_names.leaves_out(row.label):  # so that it is left out when read again
            cells = [row.label, "original", "", "", _LEFT_OUT]
        added |= {(row.number, place): cell for place, cell in zip(places[row.side], cells, strict=True)}
    return added


def _covering_rows(inventory: Inventory) -> set[int]:
    return {number for number, _ in inventory.scans_of_rows}


def _withdrawn_rows(
    table: Table, as_read: Collection[int], remaining: Collection[int], withdrawn: Withdrawn
) -> set[int]:
    """Find the rows of patients who have withdrawn, even where their files are gone.

    Args:
        as_read: The numbers of the rows that cover any scan in the data folder.
        remaining: Those of the rows that cover a scan of a patient who has not withdrawn.
    """
    if not withdrawn.patients:
        return set()
    found = set(as_read)
    scans = withdrawn.scans
    for row in table.rows:
        by_path = scan_id(withdrawn.key, Scan(row.file, row.frame or 1, pixel_hash=""))
        if by_path in scans or withdrawn.includes(row.patient or row.file):
            found.add(row.number)
    patients = table.roles.get("patient")
    if patients:  # `table.rows` lacks some rows, such as REDCap's for other forms
        found |= {number for number, row in table.cells() if withdrawn.includes(patients.cell(row))}
    return found.difference(remaining)


def _rows(table: Table, added: Additions, left_out: Collection[int] = ()) -> Iterator[list[str]]:
    """Yield the table's rows with the new cells in place. Empty rows and those above the header get none."""
    new_columns = sorted({place for _, place in added})
    for number, row in enumerate(table.sheet.rows(), 1):
        if number in left_out:
            continue
        cells = [plain_cell(cell) for cell in row]
        if row and number >= table.top:
            cells += [""] * (new_columns[-1] + 1 - len(cells))
            for place in new_columns:
                cells[place] = added.get((number, place), cells[place])
        yield cells


class _Number:
    """A signed number as it was written, which no spreadsheet would run, and so needs no guard."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _as_csv(table: Table, added: Additions, left_out: Collection[int]) -> str:
    texts = _rows(table, added, left_out)
    rows = ([_Number(cell) if _NUMBER.fullmatch(cell) else cell for cell in row] for row in texts)
    out = io.StringIO()
    write_csv(out, rows, table.sheet.separator)
    return out.getvalue()


def _as_workbook(table: Table, added: Additions, left_out: Collection[int], source: Path) -> bytes:
    """Add the cells to a copy of the workbook, or make one.

    Where rows are left out, no copy is made, since other sheets, comments and formulas could hold those patients too.
    """
    if table.sheet.name and not left_out:
        return copy_of_workbook(source, table.sheet.name, added)
    rows = enumerate(_rows(table, added, left_out), 1)
    return new_workbook({(number, place): cell for number, row in rows for place, cell in enumerate(row)})


def _inventory(state: Path, given: Reading) -> tuple[Inventory, Cache]:
    folder, _ = recorded_source(state)
    if folder is None:
        raise InputError(f"No job has read scans with the state {state}, so it has no table. Run a job first.")
    inventory, cache = read_again(state, folder, given)
    if inventory.table is None:
        raise InputError(
            f"The labels of {folder} come from no table. Drop --table, or name the table with --labels or --reading."
        )
    return inventory, cache


def export_table(
    state: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    run: str | None = None,
    labels: str | PathLike[str] | None = None,
    reading: str | PathLike[str] | None = None,
) -> int:
    """Write the site's own label table with new columns: the label in force, who decided it and when.

    Returns the number of scans whose label a person or a method has set. The table itself is only read. The
    rows of patients who have withdrawn are left out.

    Args:
        state: The site's state folder. The data is read as its latest job read it.
        out: A new `.csv` or `.xlsx` file. By default, CSV goes to standard output.
        run: The run whose edits count. By default, the latest.
        labels: The label table, if it has moved.
        reading: Reading options, or the `site.yaml`, which outrank those that the latest job recorded.
    """
    folder = Path(state)
    target = Path(out) if out else None
    require_log(folder)
    if target and (target.exists() or target.suffix.lower() not in (".csv", ".tsv", ".xlsx")):
        raise InputError(f"Cannot write {target}. Give the name of a new .csv or .xlsx file.")
    as_read, cache = _inventory(folder, given_reading(reading, labels))
    withdrawn = read_withdrawn(folder)
    inventory = withdrawn.leave_out(as_read, cache)
    outcomes = _outcomes(folder, run, inventory.scans)
    source = inventory.table or Path()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
        table = read_table(source, Reading.model_validate(inventory.options))
        added = _additions(table, inventory, outcomes)
        left_out = _withdrawn_rows(table, _covering_rows(as_read), _covering_rows(inventory), withdrawn)
        if target is None:
            sys.stdout.write(_as_csv(table, added, left_out))
        else:
            require_outside(target, inventory.folder)
            if target.suffix.lower() == ".xlsx":
                write_atomic(target, _as_workbook(table, added, left_out, source))
            else:
                write_atomic(target, _as_csv(table, added, left_out).encode("utf-8-sig"))
    if left_out:
        sheets = ", and any other sheets" if table.sheet.name else ""
        log.info("Left out %s of patients who have withdrawn%s.", counted(len(left_out), "row"), sheets)
    groups = {id(group): group for groups in inventory.scans_of_rows.values() for group in groups}
    without_row = outcomes.keys() - {(scan.file, scan.frame) for group in groups.values() for scan in group}
    if without_row:
        log.warning(
            "The table has no row for %s with a new or confirmed label: %s. 'octfl labels export' lists every scan.",
            counted(len(without_row), "scan"),
            some(sorted({file for file, _ in without_row})),
        )
    return len(outcomes)
