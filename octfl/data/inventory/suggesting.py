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
from octfl.data.labels.patients import contradictions
from octfl.data.options import Reading, Unsettled, given_reading, reading_for
from octfl.data.records import Finding
from octfl.storage.versions import Version

_MAX_TRIALS = 24
_OTHER_EYE = {"OD": "OS", "OS": "OD", "OU": "OU"}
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
        labelled: The number of scans with a label.
        contradictions: The number of signs that the patient ids are no patients'.
    """

    problems: list[str]
    solvable: list[Finding]
    was_read: bool = False
    labelled: int = 0
    contradictions: int = 0

    def improves_on(self, before: "_Outcome", finding: Finding) -> bool:
        """Tell whether the finding is gone, and the data does not speak against the options that removed it."""
        is_about_patients = "path_pattern" in finding.options or "patient" in finding.options.get("columns", {})
        is_contradicted = is_about_patients and self.contradictions > before.contradictions
        return finding.text not in self.problems and not is_contradicted and (self.was_read or bool(self.solvable))


def _check(data: Path, reading: Reading) -> _Outcome:
    try:
        inventory = take_inventory(data, Cache(user_cache()), reading=reading, checking=True)
    except Unsettled as error:
        return _Outcome([str(error)], solvable=[Finding(str(error), error.options)] if error.options else [])
    return _Outcome(
        report_on(inventory).problems,
        solvable=[finding for finding in inventory.findings if finding.options],
        was_read=True,
        labelled=sum(inventory.class_counts().values()),
        contradictions=len(contradictions(inventory.scans)),
    )


class _Trial(NamedTuple):
    """Some options, the outcome under them, and the findings that led to each guess among them."""

    options: dict[str, Any]
    outcome: _Outcome
    reasons: dict[str, list[str]]


def _try(data: Path, folder: Path, before: _Trial, finding: Finding, guess: dict[str, Any]) -> _Trial | None:
    """Read the folder with a guess added, unless that fails or does not settle the finding."""
    options = before.options | {name: _merged(before.options.get(name), value) for name, value in guess.items()}
    try:
        outcome = _check(data, Reading.model_validate(options, context=folder))
    except (InputError, ValueError):
        return None
    if not outcome.improves_on(before.outcome, finding):
        return None
    name = next(iter(guess))
    return _Trial(options, outcome, before.reasons | {name: [*before.reasons.get(name, []), finding.text]})


def _settle(data: Path, folder: Path, before: _Trial, finding: Finding) -> _Trial | None:
    """Try a finding's options. Codes for the eyes are tried both ways round, and the way that fits more scans wins.

    If neither does, numbers keep their usual order, and words are not guessed.
    """
    trial = _try(data, folder, before, finding, finding.options)
    eyes = finding.options.get("eyes")
    if not eyes:
        return trial
    swapped = _try(data, folder, before, finding, {"eyes": {code: _OTHER_EYE[eye] for code, eye in eyes.items()}})
    fit, swapped_fit = (each.outcome.labelled if each else 0 for each in (trial, swapped))
    if fit != swapped_fit:
        return trial if fit > swapped_fit else swapped
    return trial if all(map(str.isdigit, eyes)) else None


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
    each guess, and a guess stays only if the folder can then be read and does not contradict it. The problems that are
    left end the text, as comments.

    Args:
        data: One folder per class, or any tree with a label table.
        labels: The label table, if it is not `labels.csv` in the folder.
        reading: A YAML file of reading options, or a hospital's `site.yaml`.
    """
    path = Path(data)
    folder = (path if path.is_dir() else path.parent).absolute()
    in_force = reading_for(folder, given_reading(reading, labels))
    latest = _Trial(in_force.stored(), _check(path, in_force), {})
    confirmed = latest
    tried = set()
    for _ in range(_MAX_TRIALS):
        untried = [finding for finding in latest.outcome.solvable if finding.text not in tried]
        if not untried:
            break
        finding = max(untried, key=lambda finding: "labels" in finding.options)  # a table changes all the rest
        tried.add(finding.text)
        latest = _settle(path, folder, latest, finding) or latest
        if latest.outcome.was_read:
            confirmed = latest
    later_errors = [] if latest.outcome.was_read else latest.outcome.problems
    unsolved = distinct([*confirmed.outcome.problems, *later_errors])
    return _as_yaml(confirmed.options, confirmed.reasons, unsolved, folder)
