"""Rewrites the files that are derived from others: `jobs/`, and the reference of settings, commands and functions."""

import inspect
import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import octfl
from octfl.cli import app
from octfl.federation.settings import RunSettings, TrainingSettings
from octfl.methods import find_settings, method_names, presets

ROOT = Path(__file__).parent.parent

SETTINGS = """\
Each source outranks the one before: the default, `app_configs/METHOD.yaml`, `--config`, `--set`, and `--rounds` or
`--seed`. `--config` takes a YAML file that begins with `format: 2`, or the name of one in `app_configs/`, such as
`paper-kermany`. Give a list to `--set` with commas: `--set augment=flip,gain`."""
COMMANDS = """\
Results go to standard output and progress to standard error. The exit status is 0 when the work is done, also with
warnings; 1 when a check or a run failed; and 2 for bad usage or input."""
PYTHON = """\
Each command calls one of these functions; `help()` describes their arguments. They, their results and the errors
`InputError` and `RunError` (both kinds of `OctflError`) are the public interface, with
[`octfl.extend`](../how-to/developer/new-method.md). Other submodules are private. Progress goes to the logger `octfl`,
at level `INFO`."""


def write_jobs(out: Path) -> None:
    """Write a job into `out` for each file of `app_configs/`."""
    for name, config in presets().items():
        octfl.export_job(out=out / name, config=config)


def _shown(value: object) -> str:
    return "unset" if value is None else "`" + json.dumps(value).replace('"', "") + "`"


def _setting_row(name: str, methods: tuple[str, ...]) -> str:
    """A setting's most common default, then those of the methods that have another."""
    defaults = {method: _shown(getattr(find_settings(method).model_validate({}), name)) for method in methods}
    usual = Counter(defaults.values()).most_common(1)[0][0]
    others = "".join(f"; {default} for {method}" for method, default in defaults.items() if default != usual)
    descriptions = [find_settings(method).model_fields[name].description or "" for method in methods]
    return f"| `{name}` | {usual}{others} | {max(descriptions, key=len)} |"


def _settings() -> Iterator[str]:
    """A table for each group of methods that share settings, the largest group first."""
    users: dict[str, list[str]] = defaultdict(list)
    for method in method_names():
        for name in find_settings(method).model_fields:
            users[name].append(method)
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, methods in users.items():
        groups[tuple(methods)].append(name)
    for group in sorted(groups, key=lambda group: (-len(group), group)):
        names = groups[group]
        if names[0] in RunSettings.model_fields:
            yield "\n## Every method"
        elif names[0] in TrainingSettings.model_fields:
            title = "Referral and subgroups" if "referable" in names else "Training"
            others = [method for method in method_names() if method not in group]
            yield f"\n## {title}\n\nEvery method has these, except {', '.join(others)}."
        else:
            yield f"\n## {', '.join(group)}"
        yield "\n| setting | default | meaning |\n|---|---|---|"
        yield from (_setting_row(name, group) for name in names)


def _option_item(option: Any) -> str:
    names = " / ".join([option.opts[0], *option.secondary_opts])
    usage = " ".join(filter(None, [names, option.metavar]))
    if option.required:
        return f"- `{usage}` (required): {option.help}"
    if option.default is None or option.default is False:
        return f"- `{usage}`: {option.help}"
    return f"- `{usage}` (default `{option.default}`): {option.help}"


def _commands(command: Any, words: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for name, child in command.commands.items():
            yield from _commands(child, f"{words} {name}")
        return
    arguments = [parameter.metavar for parameter in command.params if parameter.param_type_name == "argument"]
    yield f"\n## `{' '.join([words, *arguments])}`\n\n{command.help}"
    options = [_option_item(parameter) for parameter in command.params if parameter.param_type_name == "option"]
    if options:
        yield from ["", *options]


def _functions() -> Iterator[str]:
    yield ""
    for name in octfl.__all__:
        function = getattr(octfl, name)
        if inspect.isfunction(function) or function is octfl.OctflRecipe:
            parameters = inspect.signature(function).parameters.values()
            signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
            yield f"- `octfl.{name}{signature}`: {(function.__doc__ or '').splitlines()[0]}"


def _page(title: str, introduction: str, lines: Iterator[str]) -> str:
    return "\n".join([f"# {title}\n\n<!-- Written by `make generated`. -->\n", introduction, *lines]) + "\n"


def reference_pages() -> dict[Path, str]:
    """The text of each generated page of the manual."""
    folder = ROOT / "docs" / "reference"
    return {
        folder / "settings.md": _page("Settings", SETTINGS, _settings()),
        folder / "commands.md": _page("Commands", COMMANDS, _commands(typer.main.get_command(app), "octfl")),
        folder / "python.md": _page("Python", PYTHON, _functions()),
    }


if __name__ == "__main__":
    shutil.rmtree(ROOT / "jobs")
    write_jobs(ROOT / "jobs")
    for path, text in reference_pages().items():
        path.write_text(text, encoding="utf-8")
