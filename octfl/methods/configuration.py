"""Working out a run's method and settings from its defaults, a file and single overrides."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import suggest
from octfl.federation.settings import Settings
from octfl.methods import find_settings, only_sums
from octfl.storage.files import read_mapping, shipped
from octfl.storage.validation import PARTIAL, validated
from octfl.storage.versions import Version


def _config_file(config: str | PathLike[str]) -> Path:
    """Find the file of `--config`: a path, or else the name of a file in `app_configs/`."""
    presets = {path.stem: path for path in shipped("app_configs").glob("*.yaml")}
    if Path(config).exists():
        return Path(config)
    if str(config) not in presets:
        raise InputError(f"--config {config} is neither a file nor a preset. {suggest(str(config), presets)}")
    return presets[str(config)]


def configure(
    method: str | None,
    config: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    base: Mapping[str, Any] | None = None,
) -> tuple[str, Settings]:
    """The method's name and settings.

    Each source outranks the one before: the defaults, `base` or else `app_configs/METHOD.yaml`, `config`, and
    `overrides`. A file that names another method gives only the settings that this method has too.
    """
    from_file = read_mapping(_config_file(config), Version.SETTINGS) if config is not None else {}
    written_for = from_file.pop("method", None)
    name = method or written_for or (base or {}).get("method")
    if name is None:
        raise InputError("No method is given. Pass --method; 'octfl methods' lists them.")
    kind = find_settings(str(name))
    if written_for not in (None, name):
        foreign = find_settings(str(written_for)).model_fields.keys() - kind.model_fields.keys()
        if "epsilon" in foreign and from_file.get("epsilon") is not None:
            raise InputError(f"{config} sets 'epsilon', and {name} cannot be private. Use {written_for}, or remove it.")
        from_file = {key: value for key, value in from_file.items() if key not in foreign}
    new = base is None
    if base is None:
        own = shipped("app_configs") / f"{name}.yaml"
        base = read_mapping(own, Version.SETTINGS) if own.exists() else {}
    values = {key: value for key, value in base.items() if key in kind.model_fields or base.get("method") == name}
    values.pop("method", None)
    validated(kind, {key: value for key, value in from_file.items() if key not in overrides}, config, PARTIAL)
    given = from_file | dict(overrides)
    for key in sorted(kind._given_in_vain(given)):
        log.warning("The setting '%s' has no effect on %s. It can be left out.", key, name)
    recommended = kind._recommended(values | given) if new else {}
    chosen = validated(kind, recommended | values | given, f"The settings of {name}")
    only_sums(str(name), chosen)
    return str(name), chosen
