"""Arguments, options and helpers that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from octfl.common.errors import InputError
from octfl.common.text import printable
from octfl.storage.files import parse_yaml

DataFolder = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A folder of scans: one subfolder per class, or any tree with labels.csv."),
]
StateFolder = Annotated[Path, typer.Argument(metavar="STATE", help="A site's state folder.")]
ModelSource = Annotated[Path, typer.Argument(metavar="RUN_OR_MODEL", help="A run folder or a model folder.")]

MethodName = Annotated[str | None, typer.Option("--method", help="The method to run. 'octfl methods' lists them.")]
Rounds = Annotated[int | None, typer.Option(help="The number of training rounds.")]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="A YAML file of settings, or the name of a preset.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override one setting. May be repeated.")
]
LabelTable = Annotated[Path | None, typer.Option(metavar="FILE", help="The label table, if not DATA/labels.csv.")]
ReadingFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML file of reading options, such as a crop, or a site.yaml.")
]
HealthyClass = Annotated[
    str | None,
    typer.Option(metavar="CLASS", help="The healthy class. Each volume is judged by its three least healthy B-scans."),
]
Device = Annotated[str, typer.Option(help="The compute device: auto, cpu or cuda:N.")]
Reason = Annotated[str, typer.Option(help="The reason. It is written to the audit log, so do not name a patient.")]

_NOT_SETTINGS = {"method", "out", "config", "engine", "resume", "federation", "sites_from", "data", "labels", "reading"}


def command_group(description: str) -> typer.Typer:
    """Make a group of commands. Its help is plain text, since Rich is slow to import."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def pairs(assignments: list[str] | None, option: str) -> list[tuple[str, str]]:
    """Split each `NAME=VALUE` that was given to a repeatable `option`."""
    parsed = []
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"{option} {assignment} has no '='. Write it as NAME=VALUE.")
        parsed.append((name.strip(), value.strip()))
    return parsed


def collect_settings(assignments: list[str] | None, **options: object) -> dict[str, Any]:
    """Collect the settings given by `--set` and by options. Lists, maps and null are parsed; other values stay text."""
    settings: dict[str, Any] = {}
    for key, text in pairs(assignments, "--set"):
        if key in _NOT_SETTINGS:
            raise InputError(f"'{key}' is not a setting. Pass it as --{key.replace('_', '-')}.")
        is_yaml = text.startswith(("[", "{")) or text == "null"
        settings[key] = parse_yaml(text, f"--set {key}") if is_yaml else text
    return settings | {key: value for key, value in options.items() if value is not None}


def print_line(text: object) -> None:
    """Print one line that may hold a user's text, with control characters escaped."""
    print(printable(str(text)))


def print_summary(summary: Mapping[str, Any], run_folder: Path | None) -> None:
    """Print a run's summary, and where its results are."""
    from octfl.reporting.terminal import describe  # imports pydantic, which would slow down --help

    print(describe(summary))
    if run_folder:
        print_line(f"The results are in {run_folder}. Open its report.html in a browser.")
