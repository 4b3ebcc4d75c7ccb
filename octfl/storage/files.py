"""Writing files so that a crash leaves the old or the new one, and reading stored formats."""

import csv
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TextIO

import yaml
from filelock import FileLock, Timeout

from octfl.common.errors import InputError
from octfl.common.text import spreadsheet_cell
from octfl.storage.versions import upgraded

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000
# Web pages and word processors put these where a person sees a plain space, or nothing. Within a name they stay.
_ODD_SPACES = "\u00a0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff"
_SPACING_OF_SYNTAX = re.compile(
    rf"(?:^|(?<=[-:,\[{{]))[ {_ODD_SPACES}]++|(?<![ {_ODD_SPACES}])[ {_ODD_SPACES}]++(?=[:,#\]}}\r]|$)", re.MULTILINE
)
_MERGE_TAG = "tag:yaml.org,2002:merge"


def shipped(name: str) -> Path:
    """`app_configs`, `grids`, `jobs` or `site_templates`, from the wheel or from a checkout."""
    package = Path(str(resources.files("octfl")))
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name


def sync_folder(folder: Path) -> None:
    """Make the creation or renaming of files in `folder` durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_atomic(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    """Replace `path` with `content`, all at once and synced to disk."""
    with atomic_file(path, mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Mapping[str, Any], version: int, mode: int = 0o666) -> None:
    """Store a JSON object under a format version."""
    write_atomic(path, json.dumps({"format": version, **content}, indent=2, allow_nan=False) + "\n", mode)


def write_yaml(path: Path, content: Mapping[str, Any], version: int) -> None:
    """Store a YAML mapping under a format version."""
    write_atomic(path, yaml.safe_dump({"format": int(version), **content}, sort_keys=False, allow_unicode=True))


def write_csv(out: TextIO, rows: Iterable[Sequence[object]], separator: str = ",") -> None:
    """Write rows as CSV that is safe to open in a spreadsheet."""
    # Some Pythons quote a carriage return in a cell only if rows end in one. Unquoted, it would start a new row.
    lines = SimpleNamespace(write=lambda line: out.write(line[:-2] + "\n"))
    csv.writer(lines, delimiter=separator, lineterminator="\r\n").writerows(
        [spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )


def save_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """`write_csv` to a file, as UTF-8."""
    with path.open("w", encoding="utf-8", newline="") as out:
        write_csv(out, rows)


class _YamlLoader(yaml.SafeLoader):
    """Reads `NO` and `on` as text, and every key as it is written, since they can be labels. Refuses repeated keys."""

    def construct_flag(self, node: yaml.ScalarNode) -> bool | str:
        return node.value.lower() == "true" if node.value.lower() in ("true", "false") else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


_YamlLoader.add_constructor("tag:yaml.org,2002:bool", _YamlLoader.construct_flag)


def _check_limits(content: str) -> None:
    """Count levels and values before any is built. An alias counts as what it stands for."""
    values = 0
    sizes: dict[str | None, int] = {}  # the number of values under each anchor
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the values before it
    parser = yaml.CSafeLoader if len(content) > 2**14 else yaml.SafeLoader  # the quicker, or the clearer in its errors
    for event in yaml.parse(content, parser):
        problem = None
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.AliasEvent) and any(event.anchor == anchor for anchor, _ in opened):
            problem = "a value refers to itself"
        if isinstance(event, yaml.NodeEvent):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_YAML_DEPTH:
            problem = f"it is past the limit of {MAX_YAML_DEPTH} levels"
        if values > MAX_YAML_VALUES:
            problem = f"with its aliases written out, it is past the limit of {MAX_YAML_VALUES:,} values"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def _with_plain_spaces(text: str) -> str:
    """Make the indentation, and the spaces round YAML's punctuation, what they look like."""
    invisible = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
    return _SPACING_OF_SYNTAX.sub(lambda spacing: " " * len(spacing[0].translate(invisible)), text)


def parse_yaml(content: bytes | str, where: object) -> Any:
    """Parse YAML that a person wrote."""
    if len(content) > MAX_YAML_BYTES:
        raise InputError(f"{where} is past the limit of {MAX_YAML_BYTES >> 20} MiB for YAML. Shorten it.")
    try:
        text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
        text = _with_plain_spaces(text)
        _check_limits(text)
        return yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}. Correct the YAML.") from None
    except (yaml.YAMLError, ValueError):
        raise InputError(f"{where} is not YAML text. Save it as plain UTF-8.") from None


def read_mapping(path: Path, newest: int = 1) -> dict[str, Any]:
    """Read a YAML or JSON mapping, upgraded to the format `newest`, without its key `format`."""
    try:
        raw = path.read_bytes()
        content = json.loads(raw) if path.suffix == ".json" else parse_yaml(raw, path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it or restore it.") from None
    content = {} if content is None else content
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of the form 'name: value'. Correct the file.")
    found = content.pop("format", 1)
    return upgraded({str(key): value for key, value in content.items()}, found, newest, path)


def require_new(out: Path, remedy: str = "Choose another --out", *, besides: Sequence[str] = ()) -> None:
    """Refuse an output path that holds anything, `besides` files whose names start with one of those."""
    if out.is_file() or (out.is_dir() and any(not path.name.startswith(tuple(besides)) for path in out.iterdir())):
        raise InputError(f"{out} already exists, and octfl never overwrites results. {remedy}.")


def require_outside(out: Path, source: Path) -> None:
    """Refuse to write inside a folder of source data."""
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} lies inside {source}, which octfl only reads. Choose a folder outside it.")


@contextmanager
def alone_in(folder: Path, lock: str, refusal: str) -> Iterator[None]:
    """Hold the file `lock` in `folder`, or refuse if another process does. A folder made only for this goes again."""
    made = not folder.exists()
    held = FileLock(folder / lock)
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise InputError(refusal) from None
    try:
        yield
    finally:
        (folder / lock).unlink(missing_ok=True)
        held.release()
        if made:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Build a folder in `OUT.octfl-unfinished`, and give it the name `out` only when it is complete.

    What a killed process leaves there is in plain sight, since it may hold scans, and the next attempt removes it.
    """
    target = out.resolve()
    work = target.with_name(f"{target.name}.octfl-unfinished")
    require_new(out)
    with alone_in(work, "lock", f"Another process is writing {out}. Wait for it to end, or choose another --out."):
        require_new(out)
        partial = work / "contents"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            yield partial
            partial.replace(target)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def usable_cores() -> int:
    """The number of cores that this process may use, within its affinity and its container's quota."""
    from joblib import cpu_count  # slow to import

    return cpu_count()
