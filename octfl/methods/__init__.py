"""The methods, by name: those that `app_configs/` defines, and those that other packages register.

`app_configs/NAME.yaml` defines the method NAME under its key `definition`. Listing the methods imports none of them.
"""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import Field

from octfl.common.errors import InputError
from octfl.common.text import suggest
from octfl.federation.settings import RunSettings
from octfl.storage.files import read_mapping, shipped
from octfl.storage.validation import Strict, validated
from octfl.storage.versions import Version

if TYPE_CHECKING:
    from octfl.federation.method import Method

DEFINITION = "definition"


class _Definition(Strict):
    """A built-in method. Classes are named as `module:name`.

    Attributes:
        description: The method's line in `octfl methods`.
        settings: The class of its settings, if that has a module without PyTorch, where checking them is quick.
    """

    method_class: str = Field(alias="class")
    description: str
    settings: str | None = None


def presets() -> dict[str, Path]:
    """The files of `app_configs/`, by name."""
    return dict(sorted((path.stem, path) for path in shipped("app_configs").glob("*.yaml")))


@cache
def _read_definition(path: Path) -> _Definition | None:
    content = read_mapping(path, Version.SETTINGS)
    return validated(_Definition, content[DEFINITION], path) if DEFINITION in content else None


def _definition(name: str) -> _Definition | None:
    path = presets().get(name)
    return _read_definition(path) if path else None


def _built_in() -> dict[str, _Definition]:
    found = {name: _read_definition(path) for name, path in presets().items()}
    return {name: definition for name, definition in found.items() if definition}


def _plugins() -> dict[str, EntryPoint]:
    """The methods of other packages. None can replace a built-in one."""
    return {point.name: point for point in entry_points(group="octfl.methods") if not _definition(point.name)}


def method_names() -> list[str]:
    """List the names of the installed methods, the built-in ones first."""
    return [*_built_in(), *_plugins()]


def find_method(name: str) -> "type[Method[Any, Any]]":
    """Import the class of the method of that name."""
    definition = _definition(name)
    if definition:
        return resolve_name(definition.method_class)
    if name not in _plugins():
        raise InputError(f"There is no method '{name}'. {suggest(name, method_names())}")
    return _plugins()[name].load()


def find_settings(name: str) -> type[RunSettings]:
    """Find the settings class of the method of that name."""
    definition = _definition(name)
    if definition and definition.settings:
        return resolve_name(definition.settings)
    return find_method(name).settings_type


def list_methods() -> dict[str, str]:
    """Every installed method's name, and what it is for."""
    plugins = {name: (point.load().__doc__ or "").strip().split("\n")[0] for name, point in _plugins().items()}
    return {name: definition.description for name, definition in _built_in().items()} | plugins
