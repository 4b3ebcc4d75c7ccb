"""Rewrites the files that are derived from others: `jobs/` and `docs/reference.md`."""

import inspect
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import octfl
from octfl.cli import app
from octfl.methods import find_settings, method_names

ROOT = Path(__file__).parent.parent


def write_jobs(out: Path) -> None:
    """Write a job into `out` for each file of `app_configs/`."""
    for config in sorted((ROOT / "app_configs").glob("*.yaml")):
        octfl.export_job(out=out / config.stem, config=config)


def _settings() -> Iterator[str]:
    fields = {method: find_settings(method).model_fields for method in method_names()}
    recommended = {method: find_settings(method)._recommended({}) for method in fields}
    by_users: dict[tuple[str, ...], list[str]] = {}
    for name in dict.fromkeys(name for own in fields.values() for name in own):
        by_users.setdefault(tuple(m for m in fields if name in fields[m]), []).append(name)
    for users, names in by_users.items():
        yield f"\n### {'Every method' if len(users) == len(fields) else ', '.join(users)}\n"
        yield "| setting | default | meaning |\n|---|---|---|"
        for name in names:
            field, usual = fields[users[-1]][name], fields[users[-1]][name].default
            unusual = [f"; `{fields[m][name].default}` for {m}" for m in users if fields[m][name].default != usual]
            default = "unset" if usual is None else f"`{json.dumps(usual).replace(chr(34), '')}`"
            advised = {
                m: f"`{json.dumps(recommended[m][name]).strip(chr(34))}`" for m in users if name in recommended[m]
            }
            if len(advised) == len(users):
                default = f"{advised[users[-1]]}; in a job that leaves it out, {default}"
            else:
                unusual += [f"; {value} for a new run of {m}" for m, value in advised.items()]
            yield f"| `{name}` | {default}{''.join(unusual)} | {field.description} |"


def _commands(command: Any, words: str) -> Iterator[str]:
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{words} {name}")
    if not hasattr(command, "commands"):
        arguments = [p.metavar for p in command.params if p.param_type_name == "argument"]
        yield f"\n### `{' '.join([words, *arguments])}`\n\n{command.help}"
        options = [p for p in command.params if p.param_type_name == "option"]
        if options:
            yield "\n| option | default | meaning |\n|---|---|---|"
        for option in options:
            unset = option.default is None or option.default is False
            default = "required" if option.required else "" if unset else f"`{option.default}`"
            yield f"| `{' '.join(filter(None, [option.opts[0], option.metavar]))}` | {default} | {option.help} |"


def _functions() -> Iterator[str]:
    yield "\n| function | what it does |\n|---|---|"
    for name in octfl.__all__:
        if inspect.isfunction(function := getattr(octfl, name)):
            plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
            yield f"| `octfl.{name}{inspect.Signature(plain)}` | {(function.__doc__ or '').splitlines()[0]} |"


def reference() -> str:
    """The text of `docs/reference.md`."""
    lines = [
        "# Reference\n\n<!-- Written by `make generated`. -->\n\n## Settings\n",
        "Each source outranks the one before: the default, `app_configs/METHOD.yaml`, `--config`, `--set`, and",
        "`--rounds` or `--seed`. `--config` takes a YAML file or the name of one in `app_configs/`, such as",
        "`paper-kermany`. Give a list to `--set` with commas: `--set augment=flip,gain`.",
        *_settings(),
        "\n## Commands\n",
        "Results go to standard output and progress to standard error. The exit status is 0 when the work is done,",
        "also with warnings; 1 when a check or a run failed; and 2 for bad usage or input.",
        *_commands(typer.main.get_command(app), "octfl"),
        "\n## Python\n",
        "Each command calls one of these functions; `help()` describes their arguments. They, their results and the",
        "errors `InputError` and `RunError` (both kinds of `OctflError`) are the public interface, with",
        "[`octfl.extend`](new-method.md). Other submodules are private.",
        "Progress goes to the logger `octfl`, at level `INFO`.",
        *_functions(),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    shutil.rmtree(ROOT / "jobs")
    write_jobs(ROOT / "jobs")
    (ROOT / "docs" / "reference.md").write_text(reference(), encoding="utf-8")
