"""`octfl audit export`: the log as CSV, JSON or FHIR. Each is written as it is read, whatever the log's size."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import date
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TextIO

from octfl.audit.entries import Entry
from octfl.audit.fhir import bundle_entries
from octfl.audit.identity import read_index
from octfl.audit.selection import selected
from octfl.common.errors import InputError
from octfl.common.text import suggest
from octfl.storage.files import atomic_file, write_csv
from octfl.storage.versions import Version

Files = Mapping[str, dict[str, Any]] | None
"""Each scan id's file and frame, or None if the export is to name no file."""
_COLUMNS = (
    *("seq", "time", "site", "action", "actor", "actor_type", "run", "round", "scan", "file", "frame", "old", "new"),
    *("reason", "scores", "model", "image", "detail", "prev", "hash", "format"),
)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _with_files(entries: Iterable[Entry], files: Files) -> Iterable[Entry]:
    return entries if files is None else (entry | files.get(entry["scan"], {}) for entry in entries)


def _csv_cell(value: object) -> object:
    if isinstance(value, dict):
        return _json(value) if value else None
    return value


def _write_csv(out: TextIO, entries: Iterable[Entry], files: Files) -> None:
    columns = [name for name in _COLUMNS if files is not None or name not in ("file", "frame")]
    rows = ([_csv_cell(entry.get(name)) for name in columns] for entry in _with_files(entries, files))
    write_csv(out, chain([columns], rows))


def _write_items(out: TextIO, items: Iterable[object]) -> None:
    for number, item in enumerate(items):
        out.write((",\n" if number else "\n") + _json(item))


def _write_json(out: TextIO, entries: Iterable[Entry], files: Files) -> None:
    """Write the JSON export. File names go beside the entries, whose hashes would not cover them."""
    used = {}

    def note_file(entry: Entry) -> Entry:
        if files and entry["scan"] in files:
            used[entry["scan"]] = files[entry["scan"]]
        return entry

    out.write(f'{{"format":{Version.AUDIT_EXPORT},"entries":[')
    _write_items(out, map(note_file, entries))
    out.write("\n]")
    if files is not None:
        out.write(f',"files":{_json(used)}')
    out.write("}\n")


def _write_fhir(out: TextIO, entries: Iterable[Entry], files: Files) -> None:
    items = chain.from_iterable(map(bundle_entries, _with_files(entries, files)))
    out.write('{"resourceType":"Bundle","type":"collection"')
    first = next(items, None)
    if first:  # FHIR forbids an empty list
        out.write(',"entry":[')
        _write_items(out, chain([first], items))
        out.write("\n]")
    out.write("}\n")


_WRITERS = {"csv": _write_csv, "json": _write_json, "fhir": _write_fhir}


@contextmanager
def _new_file(path: Path) -> Iterator[TextIO]:
    """Open a file that gets its name only when it is complete."""
    if path.exists():
        raise InputError(f"{path} already exists, and octfl never overwrites results. Choose another --out.")
    with atomic_file(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
        yield text
        text.detach()  # flushes, and leaves the file open to be synced


def export_audit(
    state: str | PathLike[str],
    *,
    format: Literal["csv", "json", "fhir"] = "csv",
    out: str | PathLike[str] | None = None,
    files: bool = False,
    scan: str | None = None,
    run: str | None = None,
    actor: str | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
) -> int:
    """Write a site's log, verified, and return the number of entries. The filters are those of `audit_entries`.

    Args:
        state: The site's state folder.
        format: `csv` is safe to open in a spreadsheet. `json` holds whole entries, whose hashes can be checked.
            `fhir` is an R4 Bundle of AuditEvent and Provenance resources.
        out: A new file, which appears only if the whole log verifies. By default, standard output.
        files: Add each scan's file name, which can identify a patient.
    """
    if format not in _WRITERS:
        raise InputError(f"'{format}' is not an export format. {suggest(format, _WRITERS)}")
    folder = Path(state)
    entries = selected(folder, scan=scan, run=run, actor=actor, since=since, until=until)
    names = None
    if files:
        names = {scan_id: {"file": row.file, "frame": row.frame} for scan_id, row in read_index(folder).items()}
    count = 0

    def counted(entry: Entry) -> Entry:
        nonlocal count
        count += 1
        return entry

    with nullcontext(sys.stdout) if out is None else _new_file(Path(out)) as file:
        _WRITERS[format](file, map(counted, entries), names)
    return count
