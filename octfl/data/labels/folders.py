"""Taking classes from the names of folders, as far as the tree bears that out."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

from octfl.common.errors import InputError
from octfl.common.text import counted, fold, some, two_spellings, words
from octfl.data.labels.classes import ClassNames
from octfl.data.labels.dates import dates_in
from octfl.data.labels.layouts import DUKE
from octfl.data.labels.vocabulary import is_diagnosis, is_for_any_files, speaks_of_a_finding, subset_of
from octfl.data.options import Reading
from octfl.data.readers.frame import side_of
from octfl.data.records import Inventory, Scan

Folders = tuple[str, ...]
_MANY_FOLDERS = 15
_PATIENT = re.compile(
    r"(p|pt|pat|patient|sub|subj|subject|participant|case|id|mrn|anon)[0-9]+|[0-9]{3,}|[a-z]{1,4}[0-9]{4,}"
)
_PART_OF_YEAR = re.compile(r"20[0-9]{2}([-_. ][01][0-9]|[-_ ]?[qQ][1-4])")
_MOST_DIGITS = 7
_CONFIRM = "If they are classes, list them under 'classes' in the reading options"


def _is_patients(name: str, scans: list[Scan]) -> bool:
    patients = {scan.patient for scan in scans}
    patient = fold(patients.pop() or "") if len(patients) == 1 else ""
    return bool(_PATIENT.fullmatch(fold(name))) or (len(patient) > 2 and patient in (fold(name), *words(name)))


def _no_class(name: str, scans: list[Scan]) -> str | None:
    """Say what a folder is, if its name or its scans show that it is no class."""
    if any(dates_in(name)) or _PART_OF_YEAR.fullmatch(name):
        return "named after a date"
    if _is_patients(name, scans):
        return "a patient's folder, or a year's" if re.fullmatch("20[0-9]{2}", name) else "a patient's folder"
    if sum(map(str.isdigit, name)) > _MOST_DIGITS:
        return "an id, as of a patient or a study"
    if side_of(name) in ("R", "L"):
        return "named after an eye"
    return "a name for any files" if is_for_any_files(name) else None


class _Tree:
    """The folders that hold scans, and the one in each path that names the class."""

    def __init__(self, scans: list[Scan], names: ClassNames) -> None:
        self._names = names
        self.scans: dict[Folders, list[Scan]] = defaultdict(list)
        for scan in scans:
            parts = unicodedata.normalize("NFC", scan.file).split("/")[:-1]
            self.scans[tuple(part.strip() for part in parts)].append(scan)
        self.no_classes: dict[str, str] = {}
        self.wrappers: list[str] = []

    def _known(self, name: str) -> bool:
        return self._names.is_listed(name) or is_diagnosis(name)

    def _wraps(self, paths: list[Folders], depth: int, others: Counter[str], sole: bool, no_class: bool) -> bool:
        """Tell whether a folder only holds the class folders. `others` counts the branches in which a name occurs."""
        if sole and any(subset_of(name) for path in paths for name in path[depth + 1 : -1]):
            return True
        below = {name for path in paths for name in path[depth + 1 :]}
        if no_class:
            return any(self._known(name) or subset_of(name) for name in below)
        shared = not speaks_of_a_finding(paths[0][depth])  # `Diseased/CNV` is a class with kinds
        return any(self._known(name) and (sole or (shared and others[name] > 1)) for name in below)

    def levels(self, paths: list[Folders], depth: int = 0) -> Iterator[tuple[Folders, int]]:
        """Yield each path that has a class, and the place of its class folder."""
        branches = defaultdict(list)
        for path in paths:
            if len(path) > depth:
                branches[path[depth]].append(path)
        names_below = {name: {n for path in own for n in path[depth + 1 :]} for name, own in branches.items()}
        others = Counter(n for below in names_below.values() for n in below)
        in_subsets = {n for name, below in names_below.items() if subset_of(name) for n in below}
        sole = len({fold(name) for name in branches}) == 1
        for name, own in branches.items():
            why = None
            if not self._known(name):
                why = _no_class(name, [scan for path in own for scan in self.scans[path]])
                why = why or ("beside the subsets" if in_subsets and name not in in_subsets else None)
                if subset_of(name) or self._wraps(own, depth, others, sole, bool(why)):
                    self.wrappers += [] if subset_of(name) else [name]
                    yield from self.levels(own, depth + 1)
                    continue
            if why:
                self.no_classes[name] = why
            else:
                yield from ((path, depth) for path in own)


def _deeper_level(tree: _Tree) -> dict[str, int]:
    """Suggest the level below a folder that wraps everything, if that has few enough names to be the classes."""
    for depth in range(min(map(len, tree.scans.keys() - {()}), default=0)):
        names = {path[depth] for path in tree.scans if path}
        fit = not any(_no_class(name, []) or subset_of(name) for name in names)
        if depth and 1 < len(names) <= _MANY_FOLDERS and fit:
            return {"class_level": depth + 1}
    return {}


def _likelier_below(levels: dict[Folders, int]) -> tuple[list[str], int]:
    """Find the names one level below the classes that are diagnoses, or recur under several, and their depth."""
    above: dict[str, set[str]] = defaultdict(set)
    for path, depth in levels.items():
        for name in path[depth + 1 : depth + 2]:
            if not (_no_class(name, []) or subset_of(name) or any(map(str.isdigit, name))):
                above[name].add(path[depth])
    recurring = [name for name, classes in above.items() if len(classes) > 1]
    return [name for name in above if is_diagnosis(name)] or recurring * (len(recurring) > 1), max(levels.values()) + 2


def _report_doubts(inventory: Inventory, tree: _Tree, levels: dict[Folders, int], names: ClassNames) -> None:
    if tree.wrappers:
        inventory.notes.append(
            f"The class folders are guessed to lie below {some(list(dict.fromkeys(tree.wrappers)))}."
        )
    if tree.no_classes:
        shown = some([f"'{name}' is {why}" for name, why in tree.no_classes.items()])
        inventory.ask(
            f"These folders are not taken for classes: {shown}. Add labels.csv, or give the class folders' depth as "
            f"'class_level'. {_CONFIRM}.",
            **_deeper_level(tree),
        )
    patients: dict[str, set[str | None]] = defaultdict(set)
    for path, depth in levels.items():
        patients[path[depth]] |= {scan.patient for scan in tree.scans[path]}
    unknown = [name for name in patients if not names.is_listed(name) and not is_diagnosis(name)]
    if len(patients) == len(unknown) == 1 and (deeper := _deeper_level(tree)):
        inventory.ask(
            f"Every scan lies below '{unknown[0]}', which counts as the only class. If the classes are the folders "
            "within it, give their depth as 'class_level' in the reading options.",
            **deeper,
        )
    elif unknown and len(unknown) == len(patients) and (below := _likelier_below(levels))[0]:
        inventory.ask(
            f"The folders {some(unknown)} count as classes, but hold folders such as {some(below[0], 3)}. If those are "
            f"the classes, give their depth as 'class_level'. {_CONFIRM}.",
            class_level=below[1],
        )
    elif len(unknown) > _MANY_FOLDERS:
        inventory.problems.append(
            f"Each of {len(patients)} folders counts as a class. If they are patients or visits, add labels.csv."
        )
    elif len(unknown) > 2 and all(len(patients[name]) == 1 and None not in patients[name] for name in unknown):
        inventory.problems.append(
            f"The folders {some(unknown)} count as classes, but each holds one patient. If each is a patient's "
            f"folder, add labels.csv. {_CONFIRM}."
        )


def _name_scans(inventory: Inventory, reading: Reading, names: ClassNames) -> None:
    unlabelled = [scan for scan in inventory.scans if scan.label is None]
    for scan in unlabelled:
        if duke := DUKE.search(scan.file):
            scan.label = duke[2]
    tree = _Tree([scan for scan in unlabelled if scan.label is None], names)
    if level := reading.class_level:
        levels = {path: level - 1 for path in tree.scans if len(path) >= level}
    else:
        levels = dict(tree.levels(list(tree.scans)))
        _report_doubts(inventory, tree, levels, names)
    for path, depth in levels.items():
        for scan in tree.scans[path]:
            scan.label = path[depth]
    for scan in unlabelled:
        scan.inherited = "volume" if scan.label and scan.volume else None


def label_from_folders(inventory: Inventory, reading: Reading) -> None:
    """Give each scan that has no label yet the name of its class folder, if it lies in one."""
    own = all(scan.label for scan in inventory.scans)
    inventory.notes.append("Labels are the data set's own." if own else "Labels are the names of the class folders.")
    names = ClassNames((), reading)
    _name_scans(inventory, reading, names)
    if loose := [scan.file for scan in inventory.scans if scan.label is None]:
        inventory.problems.append(
            f"{counted(len(loose), 'scan')} had no class folder, and so no label: {some(list(dict.fromkeys(loose)))}. "
            "Only sage and concord-fast use such scans. To label them, use a folder for each class, or add labels.csv."
        )
    classes: dict[str, str | None] = {}
    for scan in inventory.scans:
        if scan.label is not None:
            if scan.label not in classes:
                classes[scan.label] = names.of_folder(scan.label, str(inventory.folder / scan.file))
            scan.label = classes[scan.label]
            scan.inherited = scan.label and scan.inherited
    names.report(inventory)
    if twins := two_spellings(inventory.class_counts()):
        raise InputError(
            f"{inventory.folder} has the folders '{twins[0]}' and '{twins[1]}', two spellings of one class. Merge "
            "them, or map one under 'spellings' in the reading options."
        )
