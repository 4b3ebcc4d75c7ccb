"""Giving scans their values in the columns that the reading option `subgroups` allows."""

from collections.abc import Callable, Sequence
from functools import cache

from octfl.common.text import fold, some
from octfl.data.devices import DEVICES, device_number
from octfl.data.labels.matching import RowGroup
from octfl.data.labels.table import Table, is_blank
from octfl.data.records import Inventory, Scan
from octfl.data.subgroups import banded, value_of

_FROM_FILES: dict[str, Callable[[Scan], str | None]] = {
    "sex": lambda scan: scan.person.sex if scan.person else None,
    "eye": lambda scan: scan.eye,
    "device": lambda scan: DEVICES[device_number(scan.device)] if scan.device else None,
}


def subgroups_from_table(table: Table, scans: Sequence[Scan], groups_of: Callable[[Scan], list[RowGroup]]) -> None:
    """Give each scan the cells of its narrowest rows that have any. Where those rows disagree, it gets none."""
    columns = table.header.subgroups
    if not columns:
        return
    cells = {number: [column.cell(row) for column in columns.values()] for number, row in table.cells()}

    @cache
    def values(group: RowGroup) -> dict[str, str]:
        found = {}
        for position, name in enumerate(columns):
            written = (cells[row.number][position] for row in group.rows)
            distinct = {banded(name, cell) for cell in written if not is_blank(cell)}
            if distinct:
                found[fold(name)] = distinct.pop() if len(distinct) == 1 else ""
        return found

    for scan in scans:
        scan.subgroups = {name: value for group in groups_of(scan)[::-1] for name, value in values(group).items()}


def subgroups_from_files(inventory: Inventory, names: Sequence[str]) -> None:
    """Fill in the sex, eye or device that a scan's file gives, and report the columns that no scan has."""
    for name in _FROM_FILES.keys() & set(map(fold, names)):
        for scan in inventory.scans:
            scan.subgroups = {name: _FROM_FILES[name](scan) or "", **(scan.subgroups or {})}
    empty = [name for name in names if not any(value_of(scan, name) for scan in inventory.scans)]
    if empty:
        inventory.add_problem(
            f"No scan has a value for {some(empty)}, which 'subgroups' lists. Give the label table such a column, or "
            "take it off the list."
        )
