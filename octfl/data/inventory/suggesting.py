"""`octfl data check --suggest`: the reading options that would settle what the check finds."""

import textwrap
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from octfl.common.errors import InputError
from octfl.common.text import printable
from octfl.data.cache.store import Cache, user_cache
from octfl.data.grouping import distinct
from octfl.data.inventory.check import report_on
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading, Unsettled, given_reading, reading_for
from octfl.data.records import Finding
from octfl.storage.versions import Version

_MAX_TRIALS = 24
_CONFIRM = "# Each option below a comment is a guess. Confirm it, then save this as reading.yaml in the data folder.\n"


def _merged(old: Any, new: Any) -> Any:
    """Add a suggestion to an option's value. What is there already stays."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: value for key, value in new.items() if key not in old}
    if isinstance(old, list):
        return distinct([*old, *new])
    return new if old is None else old


class _Outcome(NamedTuple):
    """The result of checking a folder under some options.

    Attributes:
        problems: The text of every problem.
        solvable: The findings that come with options to try.
        was_read: False if an error stopped the check.
    """

    problems: list[str]
    solvable: list[Finding]
    was_read: bool

    def improves_on(self, before: "_Outcome", finding: Finding) -> bool:
        """Tell whether the finding is gone, without a new error that no option can solve."""
        is_dead_end = before.was_read and not self.was_read and not self.solvable
        return finding.text not in self.problems and not is_dead_end


def _check(data: Path, reading: Reading) -> _Outcome:
    try:
        inventory = take_inventory(data, Cache(user_cache()), reading=reading, checking=True)
    except Unsettled as error:
        solvable = [Finding(str(error), error.options)] if error.options else []
        return _Outcome([str(error)], solvable, was_read=False)
    solvable = [finding for finding in inventory.findings if finding.options]
    return _Outcome(report_on(inventory).problems, solvable, was_read=True)


def _comment(text: str) -> str:
    wrapped = textwrap.fill(printable(text), 118, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)
    return f"{wrapped}\n"


def _as_yaml(options: dict[str, Any], reasons: dict[str, list[str]], unsolved: list[str], folder: Path) -> str:
    """Write each option below the problems that led to it, and the unsolved problems last."""
    parts = [(_CONFIRM if reasons else "") + f"format: {Version.READING_OPTIONS}\n"]
    for name, value in options.items():
        if name in ("labels", "dictionary") and Path(value).is_relative_to(folder):
            value = Path(value).relative_to(folder).as_posix()
        comments = "".join(map(_comment, reasons.get(name, [])))
        parts.append(comments + yaml.safe_dump({name: value}, allow_unicode=True, sort_keys=False, width=118))
    parts += [_comment(f"No option settles this: {problem}") for problem in unsolved]
    if not reasons and not unsolved:
        parts.append("# No problems found.\n")
    return "\n".join(parts)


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
    path = Path(data)
    folder = (path if path.is_dir() else path.parent).absolute()
    in_force = reading_for(folder, given_reading(reading, labels))
    options = in_force.stored()
    outcome = _check(path, in_force)
    reasons: dict[str, list[str]] = {}
    tried = set()
    for _ in range(_MAX_TRIALS):
        untried = [finding for finding in outcome.solvable if finding.text not in tried]
        if not untried:
            break
        finding = max(untried, key=lambda finding: "labels" in finding.options)  # a table changes all the rest
        tried.add(finding.text)
        trial = options | {name: _merged(options.get(name), value) for name, value in finding.options.items()}
        try:
            trial_outcome = _check(path, Reading.model_validate(trial, context=folder))
        except (InputError, ValueError):
            continue
        if trial_outcome.improves_on(outcome, finding):
            options = trial
            outcome = trial_outcome
            first_option = next(iter(finding.options))
            reasons.setdefault(first_option, []).append(finding.text)
    return _as_yaml(options, reasons, outcome.problems, folder)
