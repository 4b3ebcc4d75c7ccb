"""Mapping the labels that a site wrote to the study's classes."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from octfl.common.text import fold, shortened, some, suggest, whole
from octfl.data.labels.vocabulary import (
    UNLABELLED,
    asks_for_no_label,
    is_diagnosis,
    is_doubtful,
    is_missing,
    is_ungradable,
    may_be_missing,
    names_a_finding,
)
from octfl.data.options import Reading, Unsettled
from octfl.data.records import Inventory

MAX_LENGTH = 100
MAX_WORDS = 12
_MAX_CLASSES_COMPARED = 200
_MAP_IT = "map it under 'spellings' in the reading options"
# A query, a spreadsheet's error such as #N/A, only punctuation, or a control character
_NOT_A_NAME = re.compile(r"\?.*|.*\?|#[A-Z/0]+!?|[^\w+-]+|-+|.*[\x00-\x1f].*")
_ALTERNATIVES = re.compile(r"[/;|&\\]| (?:or|and|vs\.?|versus|plus|und|oder|et|ou) ", re.IGNORECASE)
_LIST_SEPARATORS = re.compile(r"\s+with\s+|[\s,:()\[\]{}'\"_-]+")


def _with_new_names(classes: list[str], renamed: dict[str, str]) -> list[str]:
    """Add to the listed classes what `spellings` makes of them, so that the list may be in either vocabulary."""
    listed = {fold(name): name for name in classes}
    for name in list(listed):
        target = renamed.get(name)
        if target and (fold(target) == name or fold(target) not in listed):
            listed[fold(target)] = target
    return list(listed.values())


def _suggested(label: str) -> str | None:
    """Choose what `spellings` should make of a label that is no class. Only a missing value keeps its scans."""
    return UNLABELLED if (is_missing(label) or may_be_missing(label)) and not is_ungradable(label) else None


class ClassNames:
    """A map from each label to one spelling: that of the site's options, or else the commonest in `labels`.

    With `already_mapped`, the options were applied to the labels before, so a label that is a class stays that class.
    """

    def __init__(self, labels: Iterable[str], reading: Reading, *, already_mapped: bool = False) -> None:
        spellings = {fold(name): target for name, target in reading.spellings.items()}
        renamed = {name: target for name, target in spellings.items() if target and not asks_for_no_label(target)}
        self._classes = None if reading.classes is None else _with_new_names(reading.classes, renamed)
        targets = {fold(name): name for name in [*renamed.values(), *(self._classes or [])]}
        mapped = {name: targets[fold(renamed[name])] if name in renamed else None for name in spellings}
        self._left_out = {name for name, target in spellings.items() if not target}
        self._given = targets | mapped
        if already_mapped:
            self._given |= {name: target for name, target in targets.items() if mapped.get(name, target)}
        self._commonest: dict[str, str] = {}
        counts = Counter(labels)
        for spelling in sorted(counts, key=lambda label: (-counts[label], label)):
            self._commonest.setdefault(fold(spelling), spelling)
        self._known = self._given.keys() | self._commonest.keys()
        self._missing: list[str] = []
        self._unsure: list[str] = []

    def is_listed(self, label: str) -> bool:
        """Tell whether the site's options name this label."""
        return fold(label) in self._given

    def leaves_out(self, label: str) -> bool:
        """Tell whether the site's options map this label to null."""
        return fold(label) in self._left_out

    def _joins_diagnoses(self, label: str) -> bool:
        """Tell whether a label joins diagnoses. A space does so only between two that are labels by themselves too."""
        if re.search(r"\w\s*\+\s*\w", whole(label)):
            return True
        alternatives = [fold(part) for part in _ALTERNATIVES.split(label) if part.strip()]
        if len(alternatives) > 1 and (self._known & set(alternatives) or all(map(is_diagnosis, alternatives))):
            return True
        items = {fold(part) for part in _LIST_SEPARATORS.split(label) if part}
        if items <= self._known and sum(map(is_diagnosis, items - {"no"})) > 1:
            return True
        clauses = [fold(part) for part in label.split(",")]
        return len(clauses) > 1 and all(clause in self._known or is_diagnosis(clause) for clause in clauses)

    def _class(self, label: str, name: str | None, where: str) -> str | None:
        if self.is_listed(label):
            name = self._given[fold(label)]
        elif is_missing(label):
            self._missing.append(label)
            return None
        elif may_be_missing(label) or self._joins_diagnoses(label) or is_doubtful(label):
            self._unsure.append(label)
        if name and self._classes is not None and name not in self._classes:
            near = difflib.get_close_matches(name, self._classes, n=1)
            raise Unsettled(
                f"{where}: the label '{name}' is not under 'classes'. {suggest(name, self._classes)} Correct it, or "
                f"{_MAP_IT}.",
                spellings={label: near[0] if near else None},
            )
        return name or None

    def of_folder(self, label: str, where: str) -> str | None:
        """Return the class of a folder's name. None leaves its scans unlabelled."""
        return self._class(label, label, where)

    def of_cell(self, label: str, where: str) -> str | None:
        """Return the class of a table's cell. None leaves its scans unlabelled."""
        if not self.is_listed(label) and not is_missing(label):
            if len(label) > MAX_LENGTH or label.count(" ") >= MAX_WORDS:
                raise Unsettled(
                    f"{where}: '{shortened(label)}' is a note and no class, which has at most {MAX_LENGTH} characters "
                    f"and {MAX_WORDS} words. Move it to another column, or {_MAP_IT}."
                )
            if _NOT_A_NAME.fullmatch(label) or self._joins_diagnoses(label):
                raise Unsettled(
                    f"{where}: '{label}' is not a class. Give one, leave the cell blank if unsure, or {_MAP_IT}.",
                    spellings={label: None},
                )
        return self._class(label, self._commonest[fold(label)], where)

    def _rare_unknowns(self, counts: dict[str, int]) -> list[str]:
        """List the classes that name no finding, and are no commoner than any that does."""
        findings = {name: count for name, count in counts.items() if self.is_listed(name) or names_a_finding(name)}
        rarest = min(findings.values()) if len(findings) > 1 else 0
        accounted_for = {*findings, *self._unsure, *likely_typos(counts)}
        return [name for name, count in counts.items() if count <= rarest and name not in accounted_for]

    def report(self, inventory: Inventory) -> None:
        """Report the labels that were read as missing values, and those that may be no classes."""
        remedy = (
            "In the reading options, list each under 'classes', or map it under 'spellings': to null, which leaves its "
            f"scans out, or to '{UNLABELLED}'."
        )
        for labels, what in (
            (self._missing, "mark a missing value, so their scans have no label"),
            (self._unsure, "count as classes, but may mark a missing value or a doubt, join diagnoses or be a note"),
            (self._rare_unknowns(inventory.class_counts()), "count as classes, but are rare and name no known finding"),
        ):
            if labels:
                shown = some([f"'{label}'" for label in labels], 10)
                spellings = {label: _suggested(label) for label in labels}
                inventory.add_problem(f"These labels {what}: {shown}. {remedy}", spellings=spellings)


def _same_numbers(counts: dict[str, int]) -> dict[str, str]:
    """Map each class such as `01` or `1.000` to the shortest one of the same value."""
    shortest: dict[float, str] = {}
    twins = {}
    for name in sorted(counts, key=len):
        with suppress(ValueError):
            first = shortest.setdefault(float(name.replace(",", ".")), name)
            if first != name:
                twins[name] = first
    return twins


def likely_typos(counts: dict[str, int]) -> dict[str, str]:
    """Map each rare class that looks like a mistyped common one to that one. `grade 1` is no typo of `grade 2`."""
    typos = _same_numbers(counts)
    if len(counts) > _MAX_CLASSES_COMPARED:
        return typos
    numbers = {name: re.findall(r"\d+", name) for name in counts}
    for name, count in counts.items():
        commoner = {
            fold(other): other for other in counts if counts[other] >= 3 * count and numbers[other] == numbers[name]
        }
        similar = difflib.get_close_matches(fold(name), commoner, n=1, cutoff=0.8)
        anagrams = [other for other in commoner if sorted(other) == sorted(fold(name))]
        if similar or anagrams:
            typos[name] = commoner[(similar or anagrams)[0]]
    return typos
