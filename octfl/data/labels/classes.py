"""Mapping the labels that a site wrote to the study's classes."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable

from octfl.data.options import Reading
from octfl.errors import InputError
from octfl.text import fold, suggest

_MAP_IT = "map it under 'spellings' in the reading options"
_DOUBTFUL = re.compile(r"\?.*|.*\?|#[A-Z/0]+!?|[^\w+-]+|-+")


class ClassNames:
    """A map from each label to one spelling: that of the site's options, or else the commonest in `labels`."""

    def __init__(self, labels: Iterable[str], reading: Reading) -> None:
        self._counts, self._classes = Counter(labels), reading.classes
        targets = {fold(name): name for name in [*reading.spellings.values(), *(reading.classes or [])] if name}
        self._given: dict[str, str | None] = {**targets}
        self._given |= {fold(name): to and targets[fold(to)] for name, to in reading.spellings.items()}
        self._commonest: dict[str, str] = {}
        for spelling, _ in sorted(self._counts.items(), key=lambda item: (-item[1], item[0])):
            self._commonest.setdefault(fold(spelling), spelling)
        self._known = self._given.keys() | self._commonest.keys()

    def _check(self, name: str | None, where: str) -> str | None:
        if name and self._classes is not None and name not in self._classes:
            advice = suggest(name, self._classes)
            raise InputError(f"{where}: the label '{name}' is not under 'classes'. {advice} Correct it, or {_MAP_IT}.")
        return name or None

    def of_folder(self, label: str, where: str) -> str | None:
        """Return the class of a folder's name. None leaves its scans unlabelled."""
        return self._check(self._given.get(fold(label), label), where)

    def of_cell(self, label: str, where: str) -> str | None:
        """Return the class of a table's cell. None leaves its scans unlabelled."""
        if fold(label) in self._given:
            return self._check(self._given[fold(label)], where)
        parts = [fold(part) for part in re.split(r"[/;]| or ", label) if part.strip()]
        if _DOUBTFUL.fullmatch(label) or (len(parts) > 1 and not self._known.isdisjoint(parts)):
            raise InputError(
                f"{where}: '{label}' is not a class. Give one, leave the cell blank if unsure, or {_MAP_IT}."
            )
        return self._check(self._commonest[fold(label)], where)


def likely_typos(counts: dict[str, int]) -> dict[str, str]:
    """Map each rare class that looks like a mistyped common one to that one. `grade 1` is no typo of `grade 2`."""
    typos = {}
    for name, count in counts.items() if len(counts) <= 200 else ():
        digits = re.findall(r"\d+", name)
        common = {fold(c): c for c, n in counts.items() if n >= 3 * count and re.findall(r"\d+", c) == digits}
        near = difflib.get_close_matches(fold(name), common, n=1, cutoff=0.8)
        if near := near or [other for other in common if sorted(other) == sorted(fold(name))]:
            typos[name] = common[near[0]]
    return typos
