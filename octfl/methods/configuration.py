"""Working out a run's method and settings from its defaults, a file and single overrides."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.common.errors import InputError
from octfl.common.text import suggest
from octfl.federation.settings import RunSettings, TrainingSettings
from octfl.methods import DEFINITION, find_method, find_settings, presets
from octfl.storage.files import read_mapping
from octfl.storage.validation import PARTIAL, validated
from octfl.storage.versions import settings_format


def _config_file(config: str | PathLike[str]) -> Path:
    """Find the file of `--config`: a path, or else the name of a file in `app_configs/`."""
    if Path(config).exists():
        return Path(config)
    if str(config) not in presets():
        raise InputError(f"--config {config} is neither a file nor a preset. {suggest(str(config), presets())}")
    return presets()[str(config)]


def _read(path: Path, method: str | None) -> dict[str, Any]:
    """Read a file of settings. A copy of a method's own file names classes, which are ignored."""
    content = read_mapping(path, settings_format(method))
    content.pop(DEFINITION, None)
    return content


def _for_method(name: str, values: Mapping[str, Any], where: object) -> dict[str, Any]:
    """Drop the key `method`, and where it names another method, the settings that only that one has."""
    written_for = str(values.get("method") or name)
    foreign = find_settings(written_for).model_fields.keys() - find_settings(name).model_fields.keys()
    if "epsilon" in foreign and values.get("epsilon") is not None:
        raise InputError(f"{where} sets 'epsilon', and {name} cannot be private. Use {written_for}, or remove it.")
    return {key: value for key, value in values.items() if key != "method" and key not in foreign}


def _refuse_training_settings(name: str, given: Mapping[str, Any]) -> None:
    lacked = TrainingSettings.model_fields.keys() - find_settings(name).model_fields.keys()
    for key in given:
        if key in lacked:
            raise InputError(f"{name} trains no network, so it has no setting '{key}'. Leave that out.")


def _require_masking(name: str, settings: RunSettings) -> None:
    if settings.secure_aggregation is True:
        from octfl.federation.server.opening import check_maskable  # only this check needs PyTorch

        check_maskable(name, find_method(name), settings)


def _require_coarse_labels(name: str, settings: RunSettings) -> None:
    if settings.mapping.coarse_labels:
        from octfl.federation.server.opening import check_coarse_labels  # it needs PyTorch too

        check_coarse_labels(name, find_method(name), settings)


def configure(
    method: str | None,
    config: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    base: Mapping[str, Any] | None = None,
) -> tuple[str, RunSettings]:
    """The method's name and settings.

    Each source outranks the one before: the defaults, `base` or else `app_configs/METHOD.yaml`, `config`, and
    `overrides`. A file that names another method gives only the settings that this method has too.

    Args:
        base: The settings that a job or a run has stored.
    """
    stored_method = (base or {}).get("method")
    from_file = {} if config is None else _read(_config_file(config), method or stored_method)
    name = method or from_file.get("method") or stored_method
    if name is None:
        raise InputError("No method is given. Pass --method; 'octfl methods' lists them.")
    name = str(name)
    kind = find_settings(name)
    if base is None:
        base = _read(presets()[name], name) if name in presets() else {}
    from_file = _for_method(name, from_file, config)
    given = from_file | dict(overrides)
    _refuse_training_settings(name, given)
    validated(kind, {key: value for key, value in from_file.items() if key not in overrides}, config, PARTIAL)
    settings = validated(kind, _for_method(name, base, "The run") | given, f"The settings of {name}")
    _require_masking(name, settings)
    _require_coarse_labels(name, settings)
    return name, settings
