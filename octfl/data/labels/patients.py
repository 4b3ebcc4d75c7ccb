"""Guessing patients from file names, and reporting patient ids that the data contradicts."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from posixpath import basename
from typing import NamedTuple

from octfl.common.text import counted, fold, some, words
from octfl.data.grouping import distinct
from octfl.data.labels.dates import dates_in
from octfl.data.labels.numbering import recurring_ids, report_restarts, separate_folders
from octfl.data.labels.vocabulary import is_diagnosis, is_generic_folder, subset_of
from octfl.data.readers.identifiers import laterality
from octfl.data.records import Inventory, Person, Scan

_NAME = re.compile(r"(?P<prefix>.+)-(?P<patient>[^-]+)-[0-9]+\.\w+")
_EYE = re.compile(r"(?<![A-Za-z])(O[DSU]|left|right)(?![A-Za-z])|(?<=[0-9]_)[RL]E?$", re.IGNORECASE)
_LIKE_A_VISIT = re.compile(
    r"(v|visit|day|week|month)_?[0-9]{1,2}|[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])", re.IGNORECASE
)
_REMEDY = "Add a 'patient' column to the label table, or set 'path_pattern' in the reading options."


class Guess(NamedTuple):
    """A patient taken from a file's name, and what stands before it there."""

    patient: str
    prefix: str


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _guess(name: re.Match[str], numbers_are_dates: bool) -> Guess | None:
    """Take the middle of `PREFIX-PATIENT-NUMBER`. If that is an eye or a date, take the last id that is neither."""
    text = name.string
    start, end = name.span("patient")
    dates = [found for found, _ in dates_in(text)]
    if not numbers_are_dates:
        dates = [found for found in dates if not (found[0].isdigit() and len(found[0]) == 8)]
    is_date = any(found.start() < end and found.end() > start for found in dates)
    is_eye = laterality(name["patient"]) or _EYE.search(name["patient"])
    if not is_date and not is_eye:
        return Guess(name["patient"], name["prefix"])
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
    names = {}
    for file in distinct(scan.file for scan in scans if not scan.patient):
        name = _NAME.fullmatch(basename(file))
        if name:
            names[file] = name
    numbers = {name["patient"] for name in names.values() if name["patient"].isdigit()}
    like_dates = sum(any(dates_in(number)) for number in numbers)
    numbers_are_dates = 2 * like_dates >= len(numbers)  # among many numbers, a few look like dates by chance
    guesses = {}
    for file, name in names.items():
        guess = _guess(name, numbers_are_dates)
        if guess:
            guesses[file] = guess
    for scan in scans:
        if not scan.patient and scan.file in guesses:
            scan.patient = guesses[scan.file].patient
    return guesses


def _may_be_an_id(text: str, classes: set[str]) -> bool:
    if not text or fold(text) in classes:
        return False
    if _has_digit(text):
        return True
    if is_generic_folder(text):
        return False
    return not any(
        fold(word) in classes or is_diagnosis(word) or laterality(word) or subset_of(word) for word in words(text)
    )


def _file_with_id_as_prefix(scans: list[Scan], guesses: dict[str, Guess]) -> str | None:
    """Find a file whose prefix could as well be the patient, since ids recur under it or it has several of them."""
    classes = {fold(scan.label) for scan in scans if scan.label}
    all_prefixes = {guess.prefix for guess in guesses.values()}
    prefixes = {prefix for prefix in all_prefixes if _may_be_an_id(prefix, classes)}
    pairs = {guess for guess in guesses.values() if guess.prefix in prefixes}
    ids_recur = len({guess.patient for guess in pairs}) < len(pairs)
    numbered_prefixes_recur = len(prefixes) < len(pairs) and all(map(_has_digit, prefixes))
    if len(prefixes) > 1 and (ids_recur or numbered_prefixes_recur):
        return next(file for file, guess in guesses.items() if guess in pairs)
    return None


def _objection(scans: list[Scan], guesses: dict[str, Guess]) -> tuple[str, str] | None:
    """Return the strongest evidence against the guesses, with the `path_pattern` of the other reading."""
    file = _file_with_id_as_prefix(scans, guesses)
    if file:
        return f"in {file}, '{guesses[file].prefix}' could as well be the patient", "**/{patient}-*"
    shared = recurring_ids(scans, lambda scan: scan.label)
    if shared:
        prefixes_differ = len({guess.prefix for guess in guesses.values()}) > 1
        return (
            f"the ids {shared[0]} to {shared[-1]} recur in every class folder, or in several. They count as one "
            "patient each, which is wrong if each class is numbered afresh",
            "**/{patient}-{patient}-*" if prefixes_differ else "**/{patient}/*-{patient}-*",
        )
    names = Counter(map(basename, guesses))
    if 2 * len(names) <= len(guesses):
        return f"names such as {names.most_common(1)[0][0]} recur in several folders", "**/{patient}/*"
    ids = distinct(guess.patient for guess in guesses.values())
    if len(ids) > 1 and all(map(_LIKE_A_VISIT.fullmatch, ids)):
        return f"'{min(ids)}' could as well be a visit or a date", "**/{patient}-*"
    for patient in ids:
        if not _has_digit(patient):
            return f"'{patient}' is a word and no id", "**/{patient}-*"
    return None


def _report_guesses(inventory: Inventory, guesses: dict[str, Guess]) -> None:
    file, guess = next(iter(guesses.items()))
    scans = [scan for scan in inventory.scans if scan.file in guesses]
    note = (
        f"The patient of {counted(len(scans), 'scan')} is guessed from the file's name, as {guess.patient} from {file}"
    )
    inventory.notes.append(f"{note}.")
    objection = _objection(scans, guesses)
    if objection:
        evidence, pattern = objection
        inventory.add_problem(
            f"{note}, but {evidence}. Say where the patient stands with 'path_pattern' in the reading options; "
            "'**/*-{patient}-*' confirms the guess.",
            path_pattern=pattern,
        )


def _differences(people: set[Person]) -> Iterator[str]:
    """Yield each sign that these are several people."""
    births, sexes, surnames = (set(details) - {None} for details in zip(*people, strict=True))
    if len(births) > 1:
        yield counted(len(births), "birth date")
    if len(sexes) > 1:
        yield "both sexes"
    if len(surnames) > 1:
        yield counted(len(surnames), "surname")


def _shared_ids(scans: list[Scan]) -> list[str]:
    """List the ids that files of different people have, each with the signs of that."""
    people_by_id = defaultdict(set)
    for scan in scans:
        if scan.patient and scan.person:
            people_by_id[scan.patient].add(scan.person)
    shared = []
    for patient, people in people_by_id.items():
        differences = " and ".join(_differences(people))
        if differences:
            shared.append(f"{patient} ({differences})")
    return shared


def contradictions(scans: list[Scan]) -> list[str]:
    """State each way in which the scans show that their patient ids are no patients'."""
    found = []
    ids = distinct(scan.patient for scan in scans if scan.patient)
    labels = {fold(label) for label in {scan.label for scan in scans} if label and not _has_digit(label)}
    if ids and all(fold(patient) in labels or is_diagnosis(patient) for patient in ids):
        found.append(f"The patient ids are the names of classes: {some(ids)}.")
    elif ids and len({scan.patient for scan in scans}) == 1 and len({scan.volume or scan.file for scan in scans}) > 2:
        found.append("Every scan has the same patient id, so a split by patient is impossible.")
    shared = _shared_ids(scans)
    if shared:
        found.append(
            "Files of different people share a patient id, as after anonymising, and count as one patient: "
            f"{some(shared)}."
        )
    return found


def _pattern_below_classes(scans: list[Scan]) -> str | None:
    """Suggest that the folders within the class folders are the patients', and any within those their volumes."""
    depths = {scan.file.count("/") for scan in scans}
    if depths not in ({2}, {3}):
        return None
    for label, folder in {(scan.label, scan.folder) for scan in scans}:
        top, name, *_ = folder.split("/")
        if top != label or laterality(name) or is_generic_folder(name) or subset_of(name):
            return None
    return "*/{patient}/*" if depths == {2} else "*/{patient}/{volume}/*"


def settle_patients(
    inventory: Inventory, guesses: dict[str, Guess], in_table: Collection[str], id_level: int | None
) -> None:
    """Apply `id_level`, and report the patients that are unknown, in doubt, or guessed without the table's support."""
    scans = inventory.scans
    unconfirmed = {
        scan.file: guesses[scan.file] for scan in scans if scan.file in guesses and scan.patient not in in_table
    }
    if id_level is None:
        report_restarts(inventory, [scan for scan in scans if scan.file not in unconfirmed])
    elif id_level:
        separate_folders(scans, id_level)
    anonymous = [scan for scan in scans if scan.patient is None]
    if anonymous:
        files = distinct(scan.file for scan in anonymous)
        outcome = "is impossible" if len(anonymous) == len(scans) else "can leak"
        pattern = _pattern_below_classes(anonymous)
        options = {"path_pattern": pattern} if pattern else {}
        inventory.add_problem(
            f"{counted(len(anonymous), 'scan')} had no patient id ({some(files, 3)}), so a split by patient "
            f"{outcome}: each volume or picture stands alone. {_REMEDY}",
            **options,
        )
    if unconfirmed:
        _report_guesses(inventory, unconfirmed)
    for contradiction in contradictions(scans):
        inventory.add_problem(f"{contradiction} {_REMEDY}")
