"""Vendoring octfl's own modules as an export's `scripts` package, so that it cannot drift from `octfl predict`.

The copies differ in one way: `from octfl.x` becomes a relative import. Copied verbatim they would need the name
`octfl`, and in a process that also uses an installed octfl, whichever was imported first would replace the other.
"""

import re
import sys
from collections.abc import Iterable
from modulefinder import ModuleFinder
from pathlib import Path

from octfl.storage.files import write_atomic

_PACKAGE = Path(__file__).parents[1]
_DISTRIBUTIONS = {"bs4": "beautifulsoup4", "PIL": "pillow", "yaml": "pyyaml"}
_DICOM_DECODERS = ("pyjpegls", "pylibjpeg", "pylibjpeg-openjpeg", "python-gdcm")  # pydicom finds them itself
_NOT_REQUIRED = {"octfl", "openpyxl", "tabulate"}  # an export reads no label table, and prints no table
_INIT = '''\
"""Copied from octfl, under its licence."""

from importlib import import_module


def __getattr__(name):
    """The runner's names. It is loaded on first use, so that the decoding processes start without it."""
    return getattr(import_module("{runner}", __name__), name)
'''


def write_scripts(folder: Path, runner: str, *, needs: Iterable[str] = ()) -> list[str]:
    """Write `scripts/` and `requirements.txt` in `folder`, and return the requirements.

    The package offers the names of the module `runner`, and holds all of octfl that it imports. `needs` are
    requirements that no import shows.
    """
    finder = ModuleFinder(path=[])  # other packages are then listed as missing, and not searched
    finder.add_module("octfl").__path__ = [str(_PACKAGE)]  # type: ignore[attr-defined]
    finder.import_hook(runner)
    locations = (vars(module)["__file__"] for module in finder.modules.values())
    files = [Path(location) for location in locations if location]
    sources = {file.relative_to(_PACKAGE): file.read_text(encoding="utf-8") for file in files}
    sources[Path("__init__.py")] = _INIT.format(runner=runner.removeprefix("octfl"))
    for name, source in sources.items():
        relative = re.sub(r"(?m)^( *)from octfl\.", r"\1from " + "." * len(name.parts), source)
        write_atomic(folder / "scripts" / name, relative)
    imported = {name.partition(".")[0] for name in finder.any_missing()} - sys.stdlib_module_names - _NOT_REQUIRED
    requirements = sorted({*(_DISTRIBUTIONS.get(name, name) for name in imported), *_DICOM_DECODERS, *needs})
    write_atomic(folder / "requirements.txt", "".join(f"{name}\n" for name in requirements))
    return requirements
