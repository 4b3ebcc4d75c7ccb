"""Options and helpers that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from octfl.common.errors import InputError
from octfl.storage.files import parse_yaml

MethodName = Annotated[str | None, typer.Option("--method", help="The method; 'octfl methods' lists them.")]
Rounds = Annotated[int | None, typer.Option(help="Rounds of training.")]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="A YAML file of settings, or a preset's name.")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")]
ReadingFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Reading options, such as a crop: a YAML file, or a site.yaml.")
]
_ARGUMENTS = {"method", "out", "config", "engine", "resume", "federation"}


def group(text: str) -> typer.Typer:
    """Make a group of commands. Its help is plain text, since Rich is slow to import."""
    return typer.Typer(
        help=text, no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )


def pairs(items: list[str] | None, option: str) -> list[tuple[str, str]]:
    """Split each `LEFT=RIGHT`."""
    for item in items or []:
        if "=" not in item:
            raise InputError(f"{option} {item} has no '='. Write it as NAME=VALUE.")
    return [(left.strip(), right.strip()) for left, _, right in (item.partition("=") for item in items or [])]


def overrides(sets: list[str] | None, **flags: object) -> dict[str, Any]:
    """Collect the settings given by `--set` and by flags. Lists and null are parsed; other values stay text."""
    values: dict[str, Any] = {}
    for key, text in pairs(sets, "--set"):
        if key in _ARGUMENTS:
            raise InputError(f"'{key}' is not a setting. Pass it as --{key}.")
        values[key] = parse_yaml(text, f"--set {key}") if text.startswith("[") or text == "null" else text
    return values | {key: value for key, value in flags.items() if value is not None}
