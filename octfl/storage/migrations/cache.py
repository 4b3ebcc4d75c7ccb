"""Caches of layout 1 (release 0.1.0) and layout 2 (release 0.2.0), each in a folder of its own.

Neither may stay on disk, since a withdrawal erases only from the current layout. Layout 1 holds values that are out of
date, and is deleted. Layout 2 hands over which file holds which pixels and patients, and its files are decoded once
more. Its arrays are made again: it recorded neither its features' precision, nor every image that is now stretched.
"""

import json
import os
import re
import shutil
import sqlite3
from ast import literal_eval
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

_INDEX = "index.sqlite"
_QUOTED_PATH = re.compile(r"""(['"])(\\.|[^\\])*?\1""")
_PATIENT_FIELD = 1  # of a frame's metadata
_NEVER_MATCHING_OPTIONS = "layout 2"


class _Item(NamedTuple):
    section: str
    key: str
    value: str
    used: int


def _read_items(folder: Path) -> list[_Item]:
    try:
        with closing(sqlite3.connect(folder / _INDEX, timeout=600)) as database:
            return [_Item(*row) for row in database.execute("SELECT section, key, value, used FROM items")]
    except sqlite3.DatabaseError:  # a damaged cache costs only time
        return []


def _file_rows(items: list[_Item]) -> Iterator[tuple[object, ...]]:
    """Convert the items `'PATH' STAMP: CONTENT`. The digest is that of an item `FORMAT DIGEST OPTIONS: CONTENT`."""
    digests = {item.value: item.key.split()[1] for item in items if item.section.startswith("by-bytes")}
    for item in items:
        quoted = _QUOTED_PATH.match(item.key) if item.section.startswith("by-stamp") else None
        if quoted:
            pixel_hashes, runs, listed, *_ = json.loads(item.value)
            patients = {metadata[_PATIENT_FIELD] for _, metadata in [*runs, *listed]} - {None}
            yield (
                os.fsencode(literal_eval(quoted[0])),
                item.key[quoted.end() :],
                _NEVER_MATCHING_OPTIONS,
                digests.get(item.value),
                json.dumps(pixel_hashes),
                json.dumps(sorted(patients)),
                "",
                item.used,
            )


def _take_over_layout_2(old: Path, database: sqlite3.Connection) -> None:
    """Copy the files' records. They are committed before the old folder goes, so a crash at any point is harmless."""
    with database:
        database.executemany("REPLACE INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", _file_rows(_read_items(old)))


def _delete(folder: Path) -> None:
    """Delete a cache's folder. The index goes after the arrays, so that an interrupted deletion is taken up again."""
    for path in [*folder.glob("*.bin"), *folder.glob("*.partial")]:
        path.unlink()
    shutil.rmtree(folder)


def upgrade_cache(root: Path, current: Path, database: sqlite3.Connection) -> None:
    """Take what is useful from older layouts in `root` into the folder `current` and its index, and delete them."""
    for layout in ("v1", "v2"):
        old = root / layout
        if not (old / _INDEX).exists():
            continue
        with FileLock(current / "drop.lock"):
            if (old / _INDEX).exists():  # another process may have been quicker
                if layout == "v2":
                    _take_over_layout_2(old, database)
                _delete(old)
