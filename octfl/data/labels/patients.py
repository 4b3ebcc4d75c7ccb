"""Guessing patients from file names, and saying where the data does not bear out a patient's id."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations
from typing import NamedTuple

from octfl.common.text import counted, fold, natural, some, words
from octfl.data.labels.dates import dates_in
from octfl.data.labels.vocabulary import is_diagnosis, is_for_any_files, subset_of
from octfl.data.readers.frame import side_of
from octfl.data.records import Inventory, Scan

_NAME = re.compile(r"(?P<before>.+)-(?P<patient>[^-]+)-[0-9]+\.\w+")
_EYE = re.compile(r"(?<![A-Za-z])(O[DSU]|left|right)(?![A-Za-z])|(?<=[0-9]_)[RL]E?$", re.IGNORECASE)
_LIKE_A_VISIT = re.compile(
    r"(v|visit|day|week|month)_?[0-9]{1,2}|[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])", re.IGNORECASE
)
_REMEDY = "Add a 'patient' column to the label table, or set 'path_pattern' in the reading options."
_MOST_CLASSES = 50


class Guess(NamedTuple):
    """A patient taken from a file's name, and what stands before it there."""

    patient: str
    before: str


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _guess(name: re.Match[str], plain_dates: bool) -> Guess | None:
    """Take the middle of `ANY-PATIENT-NUMBER`. If that is an eye or a date, take the last id that is neither."""
    text, (start, end) = name.string, name.span("patient")
    dates = [found for found, _ in dates_in(text) if plain_dates or not (found[0].isdigit() and len(found[0]) == 8)]
    dated = any(found.start() < end and found.end() > start for found in dates)
    if not dated and not side_of(name["patient"]) and not _EYE.search(name["patient"]):
        return Guess(name["patient"], name["before"])
    if any(found.end() > end for found in dates):  # the number is a day, so the name has another form
        return None
    for found in dates:
        text = text[: found.start()] + "_" * len(found[0]) + text[found.end() :]
    parts = [_EYE.sub("", part).strip("_ ") for part in text[:end].split("-")]
    while parts and not _has_digit(parts[-1]):
        parts.pop()
    return Guess(parts[-1], "-".join(parts[:-1])) if parts else None


def guess_patients(scans: list[Scan]) -> dict[str, Guess]:
    """Give a patient to the scans that have none and a name that holds one. Return the guesses, by file."""
    files = dict.fromkeys(scan.file for scan in scans if not scan.patient)
    names = {file: found for file in files if (found := _NAME.fullmatch(file.rpartition("/")[2]))}
    numbers = {name["patient"] for name in names.values() if name["patient"].isdigit()}
    dates = sum(any(dates_in(number)) for number in numbers)
    plain_dates = dates >= len(numbers) - dates  # among many numbers, a few look like dates by chance
    guesses = {file: guess for file, name in names.items() if (guess := _guess(name, plain_dates))}
    for scan in scans:
        if not scan.patient and scan.file in guesses:
            scan.patient = guesses[scan.file].patient
    return guesses


def _restarting(scans: list[Scan]) -> list[str]:
    """List the ids that two classes share, if those start with the same id and nearly all of the fewer recur."""
    by_class: dict[str, set[str]] = defaultdict(set)
    for scan in scans:
        if scan.label and scan.patient:
            by_class[scan.label].add(scan.patient)
    for one, other in combinations(list(by_class.values())[:_MOST_CLASSES], 2):
        shared = one & other
        if len(shared) >= max(2, 0.8 * min(len(one), len(other))) and min(one | other, key=natural) in shared:
            return sorted(shared, key=natural)
    return []


def _may_be_an_id(text: str, classes: set[str]) -> bool:
    if _has_digit(text):
        return fold(text) not in classes
    said = (fold(word) in classes or is_diagnosis(word) or side_of(word) or subset_of(word) for word in words(text))
    return bool(text) and fold(text) not in classes and not is_for_any_files(text) and not any(said)


def _doubts(scans: list[Scan], guesses: dict[str, Guess]) -> Iterator[tuple[str, str]]:
    """Yield what speaks against the guesses, with the `path_pattern` of the other reading."""
    classes = {fold(scan.label) for scan in scans if scan.label}
    like_ids = {text for text in {guess.before for guess in guesses.values()} if _may_be_an_id(text, classes)}
    pairs = {guess for guess in guesses.values() if guess.before in like_ids}
    befores, patients = {guess.before for guess in pairs}, {guess.patient for guess in pairs}
    if len(befores) > 1 and (
        len(patients) < len(pairs) or (len(befores) < len(pairs) and all(map(_has_digit, befores)))
    ):
        file = next(file for file, guess in guesses.items() if guess in pairs)
        yield f"in {file}, '{guesses[file].before}' could as well be the patient", "**/{patient}-*"
    if shared := _restarting(scans):
        by_name = len({guess.before for guess in guesses.values()}) > 1
        yield (
            f"the ids {shared[0]} to {shared[-1]} recur in every class folder, or in several. They count as one "
            "patient each, which is wrong if each class is numbered afresh",
            "**/{patient}-{patient}-*" if by_name else "**/{patient}/*-{patient}-*",
        )
    names = Counter(file.rpartition("/")[2] for file in guesses)
    if 2 * len(names) <= len(guesses):
        yield f"names such as {names.most_common(1)[0][0]} recur in several folders", "**/{patient}/*"
    if len(ids := {guess.patient for guess in guesses.values()}) > 1 and all(map(_LIKE_A_VISIT.fullmatch, ids)):
        yield f"'{min(ids)}' could as well be a visit or a date", "**/{patient}-*"
    if wordy := [guess.patient for guess in guesses.values() if not _has_digit(guess.patient)]:
        yield f"'{wordy[0]}' is a word and no id", "**/{patient}-*"


def _report_guesses(inventory: Inventory, guesses: dict[str, Guess]) -> None:
    file, guess = next(iter(guesses.items()))
    scans = [scan for scan in inventory.scans if scan.file in guesses]
    said = (
        f"The patient of {counted(len(scans), 'scan')} is guessed from the file's name, as {guess.patient} from {file}"
    )
    inventory.notes.append(f"{said}.")
    for doubt, pattern in _doubts(scans, guesses):
        inventory.ask(
            f"{said}, but {doubt}. Say where the patient stands with 'path_pattern' in the reading options; "
            "'**/*-{patient}-*' confirms the guess.",
            path_pattern=pattern,
        )
        return


def _report_shared_ids(inventory: Inventory) -> None:
    people: dict[str, set[tuple[str | None, ...]]] = defaultdict(set)
    for scan in inventory.scans:
        if scan.patient and scan.person:
            people[scan.patient].add(scan.person)
    shared = []
    for patient, found in people.items():
        births, sexes, names = (set(details) - {None} for details in zip(*found, strict=True))
        signs = [counted(len(births), "birth date")] * (len(births) > 1) + ["both sexes"] * (len(sexes) > 1)
        signs += [counted(len(names), "surname")] * (len(names) > 1)
        shared += [f"{patient} ({' and '.join(signs)})"] if signs else []
    if shared:
        inventory.problems.append(
            f"Files of different people share a patient id, as after anonymising, and count as one patient: "
            f"{some(shared)}. {_REMEDY}"
        )


def _below_classes(scans: list[Scan]) -> dict[str, str]:
    """Suggest that the folders within the class folders are the patients', and any within those their volumes."""
    paths = {(scan.label, *scan.file.split("/")[:-1]) for scan in scans}
    depths = {len(path) for path in paths}
    if depths not in ({3}, {4}) or any(label != top or side_of(name or "") for label, top, name, *_ in paths):
        return {}
    if any(is_for_any_files(path[2] or "") or subset_of(path[2]) for path in paths):
        return {}
    return {"path_pattern": "*/{patient}/*" if depths == {3} else "*/{patient}/{volume}/*"}


def report_patients(inventory: Inventory, guesses: dict[str, Guess], in_table: Collection[str]) -> None:
    """Say which patients are unknown, guessed or in doubt. A guess that the table names too needs no word."""
    scans = inventory.scans
    if alone := [scan.file for scan in scans if scan.patient is None]:
        outcome = "is impossible" if len(alone) == len(scans) else "can leak"
        inventory.ask(
            f"{counted(len(alone), 'scan')} had no patient id ({some(list(dict.fromkeys(alone)), 3)}), so a split by "
            f"patient {outcome}: each volume or picture stands alone. {_REMEDY}",
            **_below_classes([scan for scan in scans if scan.patient is None]),
        )
    elif len({scan.patient for scan in scans}) == 1 and len({scan.volume or scan.file for scan in scans}) > 2:
        inventory.problems.append(f"Every scan has the same patient id, so a split by patient is impossible. {_REMEDY}")
    unconfirmed = (scan.file for scan in scans if scan.file in guesses and scan.patient not in in_table)
    if standing := {file: guesses[file] for file in unconfirmed}:
        _report_guesses(inventory, standing)
    _report_shared_ids(inventory)
