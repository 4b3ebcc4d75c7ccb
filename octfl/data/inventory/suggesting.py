"""`octfl data check --suggest`: the reading options that would settle what the check finds."""

import textwrap
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from octfl.common.errors import InputError
from octfl.common.text import printable
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.check import report_on
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading, Unsettled, given_reading, reading_for
from octfl.storage.versions import Version

_MOST_STEPS = 24
_CONFIRM = "# Each option below a comment is a guess. Confirm it, then save this as reading.yaml in the data folder.\n"


def _merged(old: Any, new: Any) -> Any:
    """Add a suggestion to an option's value. What is there already stays."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: value for key, value in new.items() if key not in old}
    if isinstance(old, list):
        return list(dict.fromkeys([*old, *new]))
    return new if old is None else old


def _findings(data: Path, reading: Reading) -> tuple[list[str], dict[str, dict[str, Any]], bool]:
    """Return the problems under some options, the options that may settle each, and whether the folder was read."""
    try:
        inventory = take_inventory(data, Cache(user_cache()), reading=reading, checking=True)
    except Unsettled as error:
        return [str(error)], {str(error): error.options}, False
    return report_on(inventory).problems, inventory.remedies, True


def _comment(text: str) -> str:
    return (
        textwrap.fill(printable(text), 118, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False) + "\n"
    )


def _as_yaml(options: dict[str, Any], reasons: dict[str, list[str]], left: list[str], folder: Path) -> str:
    parts = [(_CONFIRM if reasons else "") + f"format: {Version.READING_OPTIONS}\n"]
    for name, value in options.items():
        if name in ("labels", "dictionary") and Path(value).is_relative_to(folder):
            value = Path(value).relative_to(folder).as_posix()
        written = yaml.safe_dump({name: value}, allow_unicode=True, sort_keys=False, width=118)
        parts.append("".join(map(_comment, reasons.get(name, []))) + written)
    parts += [_comment(f"No option settles this: {problem}") for problem in left]
    return "\n".join(parts if reasons or left else [*parts, "# No problems found.\n"])


def suggest_reading(
    data: str | PathLike[str], *, labels: str | PathLike[str] | None = None, reading: str | PathLike[str] | None = None
) -> str:
    """Write a `reading.yaml` that would settle what `check_data` finds, for a person to confirm. Nothing is saved.

    It holds the options in force, and each guess below the problem that led to it. The folder is read again under
    each guess, since that can bring out the next problem. Those that are left end the text, as comments.

    Args:
        data: One folder per class, or any tree with a label table.
        labels: The label table, if it is not `labels.csv` in the folder.
        reading: A YAML file of reading options, or a hospital's `site.yaml`.
    """
    folder = (Path(data) if Path(data).is_dir() else Path(data).parent).absolute()
    start = reading_for(folder, given_reading(reading, labels))
    options, reasons = start.stored(), dict[str, list[str]]()
    left, remedies, was_read = _findings(Path(data), start)
    tried = set()
    for _ in range(_MOST_STEPS):
        untried = [problem for problem in remedies if remedies[problem] and problem not in tried]
        if not untried:
            break
        problem = min(untried, key=lambda problem: "labels" not in remedies[problem])  # a table changes all the rest
        tried.add(problem)
        names = list(remedies[problem])
        trial = options | {name: _merged(options.get(name), remedies[problem][name]) for name in names}
        try:
            found = _findings(Path(data), Reading.model_validate(trial, context=folder))
        except (InputError, ValueError):
            continue
        if problem not in found[0] and (found[2] or not was_read or any(found[1].values())):
            options, (left, remedies, was_read) = trial, found
            reasons.setdefault(names[0], []).append(problem)
    return _as_yaml(options, reasons, left, folder)
