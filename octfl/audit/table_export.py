"""`octfl labels export --table`: the site's own label table, with the labels in force in new columns."""

import io
import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from octfl.audit.identity import read_index, recorded_caches, recorded_reading, recorded_source
from octfl.audit.ledger import Ledger, find_run
from octfl.audit.log import read_log, require_log
from octfl.audit.reviewer_entries import ReviewerEntries
from octfl.audit.withdrawn import read_withdrawn
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, plain_cell, some
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.labels.table import Table, read_table
from octfl.data.options import Reading, given_reading
from octfl.data.records import Inventory, Scan
from octfl.storage.files import require_outside, write_atomic, write_csv

_COLUMNS = ("reviewed_label", "label_source", "decided_by", "decided_at", "review_note")
_SUFFIXES = {None: "", "R": "_od", "L": "_os"}
_NUMBER = re.compile(r"[+-][0-9]*[.,]?[0-9]+")
Additions = dict[tuple[int, int], str]
"""New cells, by row number from 1 and column from 0."""
_SOURCES_BY_PRIORITY = ("original", "method", "reviewer")


class _Outcome(NamedTuple):
    """A scan's label in force, the kind of its source, and who set it when."""

    label: str | None
    source: str
    by: str = ""
    time: str = ""


def _outcomes(state: Path, run: str | None) -> dict[tuple[str, int], _Outcome]:
    """Find, by file and frame, each label that a person or a method has set."""
    ledger = Ledger(find_run(state, run))
    reviews = ReviewerEntries()
    edits = {}
    for entry in read_log(state):
        ledger.apply(entry)
        reviews.apply(entry)
        if entry["action"] == "edit" and entry["run"] == ledger.run:
            edits[entry["scan"]] = entry
    index = read_index(state)
    found = {}
    for scan in ledger.sources.keys() & index.keys():
        source = ledger.origin(scan)
        if source != "original":
            entry = edits[scan] if source == "method" else reviews.decisions[scan][-1]
            to_the_second = entry["time"][:19] + "Z"
            found[index[scan].place] = _Outcome(ledger.label(scan), source, entry["actor"], to_the_second)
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
        note = "Left out of training"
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
    for row in table.rows:
        groups = inventory.scans_of_rows.get((row.number, row.side), [])
        key = tuple(map(id, groups))  # repeated rows share their groups
        if groups and key not in known:
            known[key] = _cells([scan for group in groups for scan in group], outcomes)
        cells = known[key] if groups else [""] * len(_COLUMNS)
        added |= {(row.number, place): cell for place, cell in zip(places[row.side], cells, strict=True)}
    return added


def _rows(table: Table, added: Additions) -> Iterator[list[str]]:
    """Yield the table's rows with the new cells in place. Empty rows and those above the header get none."""
    new_columns = sorted({place for _, place in added})
    for number, row in enumerate(table.sheet.rows(), 1):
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


def _as_csv(table: Table, added: Additions) -> str:
    rows = ([_Number(cell) if _NUMBER.fullmatch(cell) else cell for cell in row] for row in _rows(table, added))
    out = io.StringIO()
    write_csv(out, rows, table.sheet.separator)
    return out.getvalue()


def _as_workbook(table: Table, added: Additions, source: Path) -> bytes:
    """Add the cells to a copy of the workbook, or make one. They are all text, so none becomes a formula or a date."""
    import openpyxl  # slow to import
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if table.sheet.name:
        book = openpyxl.load_workbook(io.BytesIO(source.read_bytes()))
        sheet = book[table.sheet.name]
    else:
        book = openpyxl.Workbook()
        sheet = book.active
        added = {(n, place): cell for n, row in enumerate(_rows(table, added), 1) for place, cell in enumerate(row)}
    for (number, place), text in added.items():
        cell = sheet.cell(number, place + 1)
        cell.value = ILLEGAL_CHARACTERS_RE.sub(" ", text) or None
        if text:
            cell.data_type = "s"
            cell.number_format = "@"
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def _inventory(state: Path, given: Reading) -> Inventory:
    folder, _ = recorded_source(state)
    if folder is None:
        raise InputError(f"No job has read scans with the state {state}, so it has no table. Run a job first.")
    cache = Cache(next(iter(recorded_caches(state)), user_cache()), math.inf)  # the limit is for jobs to apply
    inventory = take_inventory(folder, cache, reading=given.over(recorded_reading(state)))
    inventory = read_withdrawn(state).leave_out(inventory, cache)
    if inventory.table is None:
        raise InputError(
            f"The labels of {folder} come from no table. Drop --table, or name the table with --labels or --reading."
        )
    return inventory


def export_table(
    state: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    run: str | None = None,
    labels: str | PathLike[str] | None = None,
    reading: str | PathLike[str] | None = None,
) -> int:
    """Write the site's own label table with new columns: the label in force, who decided it and when.

    Returns the number of scans whose label a person or a method has set. The table itself is only read.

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
    outcomes = _outcomes(folder, run)
    inventory = _inventory(folder, given_reading(reading, labels))
    source = inventory.table or Path()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
        table = read_table(source, Reading.model_validate(inventory.options))
        added = _additions(table, inventory, outcomes)
        if target is None:
            sys.stdout.write(_as_csv(table, added))
        else:
            require_outside(target, inventory.folder)
            if target.suffix.lower() == ".xlsx":
                write_atomic(target, _as_workbook(table, added, source))
            else:
                write_atomic(target, _as_csv(table, added).encode("utf-8-sig"))
    groups = {id(group): group for groups in inventory.scans_of_rows.values() for group in groups}
    without_row = outcomes.keys() - {(scan.file, scan.frame) for group in groups.values() for scan in group}
    if without_row:
        log.warning(
            "The table has no row for %s with a new or confirmed label: %s. 'octfl labels export' lists every scan.",
            counted(len(without_row), "scan"),
            some(sorted({file for file, _ in without_row})),
        )
    return len(outcomes)
