"""Mapping the labels that a site wrote to the study's classes."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from octfl.common.text import fold, shortened, some, suggest, whole
from octfl.data.labels.vocabulary import is_diagnosis, is_doubtful, is_missing, may_be_missing, speaks_of_a_finding
from octfl.data.options import Reading, Unsettled
from octfl.data.records import Inventory

MAX_LENGTH, MAX_WORDS = 100, 12
_MAP_IT = "map it under 'spellings' in the reading options"
_DOUBTFUL = re.compile(r"\?.*|.*\?|#[A-Z/0]+!?|[^\w+-]+|-+|.*[\x00-\x1f].*")
_ALTERNATIVES = re.compile(r"[/;|&\\]| (?:or|and|vs\.?|versus|plus|und|oder|et|ou) ", re.IGNORECASE)
_LISTED = re.compile(r"\s+with\s+|[\s,:()\[\]{}'\"_-]+")


class ClassNames:
    """A map from each label to one spelling: that of the site's options, or else the commonest in `labels`.

    With `mapped`, the labels have been through the options before, so one that is a class already stays that class.
    """

    def __init__(self, labels: Iterable[str], reading: Reading, *, mapped: bool = False) -> None:
        self._counts, self._classes = Counter(labels), reading.classes
        targets = {fold(name): name for name in [*reading.spellings.values(), *(reading.classes or [])] if name}
        self._given: dict[str, str | None] = {**targets}
        self._given |= {fold(name): to and targets[fold(to)] for name, to in reading.spellings.items()}
        self._given |= targets if mapped else {}
        self._commonest: dict[str, str] = {}
        for spelling, _ in sorted(self._counts.items(), key=lambda item: (-item[1], item[0])):
            self._commonest.setdefault(fold(spelling), spelling)
        self._known = self._given.keys() | self._commonest.keys()
        self._missing: list[str] = []
        self._unsure: list[str] = []

    def is_listed(self, label: str) -> bool:
        """Tell whether the site's options name this label."""
        return fold(label) in self._given

    def _several(self, label: str) -> bool:
        """Tell whether a label joins diagnoses. A space does so only between two that stand alone too."""
        parts = [fold(part) for part in _ALTERNATIVES.split(label) if part.strip()]
        listed = {fold(part) for part in _LISTED.split(label) if part}
        by_commas = [fold(part) for part in label.split(",")]
        return (
            bool(re.search(r"\w\s*\+\s*\w", whole(label)))
            or (len(parts) > 1 and (not self._known.isdisjoint(parts) or all(map(is_diagnosis, parts))))
            or (listed <= self._known and sum(map(is_diagnosis, listed - {"no"})) > 1)
            or (len(by_commas) > 1 and all(part in self._known or is_diagnosis(part) for part in by_commas))
        )

    def _class(self, label: str, name: str | None, where: str) -> str | None:
        if self.is_listed(label):
            name = self._given[fold(label)]
        elif is_missing(label):
            self._missing.append(label)
            return None
        elif may_be_missing(label) or self._several(label) or is_doubtful(label):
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
            if _DOUBTFUL.fullmatch(label) or self._several(label):
                raise Unsettled(
                    f"{where}: '{label}' is not a class. Give one, leave the cell blank if unsure, or {_MAP_IT}.",
                    spellings={label: None},
                )
        return self._class(label, self._commonest[fold(label)], where)

    def _strangers(self, counts: dict[str, int]) -> list[str]:
        """List the classes that name no finding, and are no commoner than any that does."""
        findings = {name: n for name, n in counts.items() if self.is_listed(name) or speaks_of_a_finding(name)}
        rarest = min(findings.values()) if len(findings) > 1 else 0
        named = {*findings, *self._unsure, *likely_typos(counts)}
        return [name for name, n in counts.items() if n <= rarest and name not in named]

    def report(self, inventory: Inventory) -> None:
        """Name the labels so far that were taken for no label, and those that were taken for a class in doubt."""
        remedy = "In the reading options, map each to null under 'spellings', or list it under 'classes'."
        for labels, what in (
            (self._missing, "mark a missing value, so their scans have no label"),
            (self._unsure, "count as classes, but may mark a missing value or a doubt, join diagnoses or be a note"),
            (self._strangers(inventory.class_counts()), "count as classes, but are rare and name no known finding"),
        ):
            if labels:
                shown = some([f"'{label}'" for label in labels], 10)
                inventory.ask(f"These labels {what}: {shown}. {remedy}", spellings=dict.fromkeys(labels))


def _same_numbers(counts: dict[str, int]) -> dict[str, str]:
    """Map each class such as `01` or `1.000` to the shortest one of the same value."""
    shortest: dict[float, str] = {}
    twins = {}
    for name in sorted(counts, key=len):
        with suppress(ValueError):
            if (first := shortest.setdefault(float(name.replace(",", ".")), name)) != name:
                twins[name] = first
    return twins


def likely_typos(counts: dict[str, int]) -> dict[str, str]:
    """Map each rare class that looks like a mistyped common one to that one. `grade 1` is no typo of `grade 2`."""
    typos = _same_numbers(counts)
    for name, count in counts.items() if len(counts) <= 200 else ():
        digits = re.findall(r"\d+", name)
        common = {fold(c): c for c, n in counts.items() if n >= 3 * count and re.findall(r"\d+", c) == digits}
        near = difflib.get_close_matches(fold(name), common, n=1, cutoff=0.8)
        if near := near or [other for other in common if sorted(other) == sorted(fold(name))]:
            typos[name] = common[near[0]]
    return typos
