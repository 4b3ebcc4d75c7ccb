"""JSON Lines files: one object on each line."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from octfl.common.errors import InputError
from octfl.storage.files import write_atomic
from octfl.storage.versions import upgraded


def write_lines(path: Path, lines: Iterable[Mapping[str, Any]], version: int) -> None:
    """Replace the file, giving each line the format version."""
    write_atomic(path, "".join(json.dumps({"format": version, **line}) + "\n" for line in lines))


def read_lines(path: Path, newest: int) -> list[dict[str, Any]]:
    """Read the objects, upgraded to the format `newest` and without their version. Blank lines are skipped."""
    found = []
    for number, text in enumerate(path.read_bytes().splitlines(), 1):
        if text.strip():
            try:
                line = dict(json.loads(text))
            except (ValueError, TypeError):
                raise InputError(f"{path}, line {number}, is not a JSON object. Restore or delete the line.") from None
            version = line.pop("format", 1)
            found.append(upgraded(line, version, newest, path))
    return found
