"""The `scripts` package of an exported model: octfl's own modules, copied, so that they cannot drift from `predict`."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from octfl.files import write_atomic

_PACKAGE = Path(__file__).parents[1]
_DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml"}
_DICOM_DECODERS = ("pyjpegls", "pylibjpeg", "pylibjpeg-openjpeg", "python-gdcm")  # pydicom finds them itself


def _file_of(module: str) -> Path | None:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def _own_imports(source: str) -> Iterator[str]:
    """Every name in octfl that the source imports, at its top or in a function, and the packages above each."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("octfl."):
            for name in node.names:
                parts = f"{node.module}.{name.name}".split(".")
                yield from (".".join(parts[:length]) for length in range(2, len(parts) + 1))


def _files_needed(source: str) -> Iterator[Path]:
    """Those that the source imports. A package that loads its modules by name brings them all."""
    for file in filter(None, map(_file_of, _own_imports(source))):
        by_name = file.name == "__init__.py" and b"import_module(" in file.read_bytes()
        yield from file.parent.glob("*.py") if by_name else [file]


def _requirements(sources: Iterable[str]) -> set[str]:
    """The packages that the sources import at their tops."""
    modules: set[str] = set()
    for node in (node for source in sources for node in ast.parse(source).body):
        if isinstance(node, ast.Import):
            modules.update(name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module or "")
    tops = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"octfl"}
    return {_DISTRIBUTIONS.get(top, top) for top in tops}


def write_scripts(folder: Path, runner: str, *, needs: Iterable[str] = ()) -> list[str]:
    """Write `scripts/` and `requirements.txt` in `folder`, and return the requirements.

    The package offers the names of the module `runner`, and holds all of octfl that it imports. Imports become
    relative, so the package may be renamed. `needs` are requirements that no import shows.
    """
    sources = {Path("__init__.py"): f'"""Copied from octfl, under its licence."""\n\nfrom {runner} import *\n'}
    pending = list(sources.values())
    while pending:
        for file in _files_needed(pending.pop()):
            if (name := file.relative_to(_PACKAGE)) not in sources:
                sources[name] = file.read_text(encoding="utf-8")
                pending.append(sources[name])
    for name, source in sources.items():
        relative = re.sub(r"(?m)^( *)from octfl\.", r"\1from " + "." * len(name.parts), source)
        write_atomic(folder / "scripts" / name, relative)
    requirements = sorted({*_requirements(sources.values()), *_DICOM_DECODERS, *needs})
    write_atomic(folder / "requirements.txt", "".join(f"{name}\n" for name in requirements))
    return requirements
