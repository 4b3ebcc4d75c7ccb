"""Taking classes from the names of folders, where the names and the scans in them suggest so."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

from octfl.common.errors import InputError
from octfl.common.text import counted, fold, some, two_spellings, words
from octfl.data.grouping import distinct, group_by, only
from octfl.data.labels.classes import ClassNames
from octfl.data.labels.dates import dates_in
from octfl.data.labels.exclusions import apply_exclusions
from octfl.data.labels.layouts import DUKE
from octfl.data.labels.vocabulary import is_diagnosis, is_generic_folder, names_a_finding, subset_of
from octfl.data.options import Reading
from octfl.data.readers.identifiers import laterality
from octfl.data.records import Inventory, Scan

Folders = tuple[str, ...]
"""The names of the folders in a scan's path, outermost first."""

_MANY_FOLDERS = 15
_PATIENT = re.compile(
    r"(p|pt|pat|patient|sub|subj|subject|participant|case|id|mrn|anon)[0-9]+|[0-9]{3,}|[a-z]{1,4}[0-9]{4,}"
)
_PART_OF_YEAR = re.compile(r"20[0-9]{2}([-_. ][01][0-9]|[-_ ]?[qQ][1-4])")
_MAX_DIGITS = 7
_CONFIRM = "If they are classes, list them under 'classes' in the reading options"


def _is_patient_folder(name: str, scans: list[Scan]) -> bool:
    """Tell whether a folder's name looks like a patient's id, or holds the one id that all its scans have."""
    if _PATIENT.fullmatch(fold(name)):
        return True
    patient = fold(only({scan.patient or "" for scan in scans}) or "")
    return len(patient) > 2 and patient in (fold(name), *words(name))


def _why_no_class(name: str, scans: list[Scan]) -> str | None:
    """Say what a folder is, if its name or its scans show that it is no class."""
    if any(dates_in(name)) or _PART_OF_YEAR.fullmatch(name):
        return "named after a date"
    if _is_patient_folder(name, scans):
        return "a patient's folder, or a year's" if re.fullmatch("20[0-9]{2}", name) else "a patient's folder"
    if sum(map(str.isdigit, name)) > _MAX_DIGITS:
        return "an id, as of a patient or a study"
    if laterality(name) in ("R", "L"):
        return "named after an eye"
    return "a name for any files" if is_generic_folder(name) else None


def could_be_class(name: str) -> bool:
    """Tell whether a folder's name is nothing else that octfl knows, such as a date, an eye or a subset."""
    return not _why_no_class(name, []) and not subset_of(name)


def _folders_of(scan: Scan) -> Folders:
    names = unicodedata.normalize("NFC", scan.file).split("/")[:-1]
    return tuple(name.strip() for name in names)


class _Tree:
    """The folders that hold scans, and a search for the one in each path that names the class.

    Attributes:
        scans: The scans that lie directly in each folder.
        rejected: Why each folder that the search gave up on is no class.
        wrappers: The folders that the search passed through, other than those of subsets.
    """

    def __init__(self, scans: list[Scan], names: ClassNames) -> None:
        self.scans = group_by(scans, _folders_of)
        self.rejected: dict[str, str] = {}
        self.wrappers: list[str] = []
        self._names = names

    def is_known_class(self, name: str) -> bool:
        """Tell whether the site's options list this name, or it is a common diagnosis."""
        return self._names.is_listed(name) or is_diagnosis(name)

    def _wraps_classes(
        self, paths: list[Folders], depth: int, *, alone: bool, rejected: bool, recurring: set[str]
    ) -> bool:
        """Tell whether the folder at `depth` of these paths only holds the class folders.

        Args:
            alone: Whether it has no siblings.
            rejected: Whether it cannot be a class itself.
            recurring: The names that occur below several of the folders at this level.
        """
        if alone and any(subset_of(name) for path in paths for name in path[depth + 1 : -1]):
            return True
        below = {name for path in paths for name in path[depth + 1 :]}
        classes_below = set(filter(self.is_known_class, below))
        if rejected:
            return bool(classes_below) or any(map(subset_of, below))
        if alone:
            return bool(classes_below)
        has_subclasses = names_a_finding(paths[0][depth])  # as `Diseased/CNV` has
        return bool(classes_below & recurring) and not has_subclasses

    def class_depths(self, paths: list[Folders], depth: int = 0) -> Iterator[tuple[Folders, int]]:
        """Yield each path that has a class, and the index of its class folder."""
        branches = group_by([path for path in paths if len(path) > depth], lambda path: path[depth])
        names_below = {
            folder: {name for path in branch for name in path[depth + 1 :]} for folder, branch in branches.items()
        }
        occurrences = Counter(name for below in names_below.values() for name in below)
        recurring = {name for name, count in occurrences.items() if count > 1}
        below_subsets = {name for folder, below in names_below.items() if subset_of(folder) for name in below}
        alone = len({fold(folder) for folder in branches}) == 1
        for folder, branch in branches.items():
            if self.is_known_class(folder):
                yield from ((path, depth) for path in branch)
                continue
            if subset_of(folder):
                yield from self.class_depths(branch, depth + 1)
                continue
            reason = _why_no_class(folder, [scan for path in branch for scan in self.scans[path]])
            if not reason and below_subsets and folder not in below_subsets:
                reason = "beside the subsets"
            if self._wraps_classes(branch, depth, alone=alone, rejected=bool(reason), recurring=recurring):
                self.wrappers.append(folder)
                yield from self.class_depths(branch, depth + 1)
            elif reason:
                self.rejected[folder] = reason
            else:
                yield from ((path, depth) for path in branch)


def _deeper_class_level(tree: _Tree) -> dict[str, int]:
    """Suggest as `class_level` the first level below the top whose few names could all be classes."""
    paths = [path for path in tree.scans if path]
    for depth in range(1, min(map(len, paths), default=0)):
        names = {path[depth] for path in paths}
        if 1 < len(names) <= _MANY_FOLDERS and all(map(could_be_class, names)):
            return {"class_level": depth + 1}
    return {}


def _likelier_classes_below(depths: dict[Folders, int]) -> list[str]:
    """Find the names one level below the class folders that are diagnoses, or else that recur under several."""
    parents = defaultdict(set)
    for path, depth in depths.items():
        if depth + 1 < len(path):
            name = path[depth + 1]
            if could_be_class(name) and not any(map(str.isdigit, name)):
                parents[name].add(path[depth])
    diagnoses = [name for name in parents if is_diagnosis(name)]
    recurring = [name for name in parents if len(parents[name]) > 1]
    return diagnoses or (recurring if len(recurring) > 1 else [])


def _report_search(inventory: Inventory, tree: _Tree) -> None:
    """Report the folders that the search for classes passed through, and those that it rejected."""
    if tree.wrappers:
        inventory.notes.append(f"The class folders are guessed to lie below {some(distinct(tree.wrappers))}.")
    if tree.rejected:
        shown = some([f"'{name}' is {reason}" for name, reason in tree.rejected.items()])
        inventory.add_problem(
            f"These folders are not taken for classes: {shown}. Add labels.csv, or give the class folders' depth as "
            f"'class_level'. {_CONFIRM}.",
            **_deeper_class_level(tree),
        )


def _report_unlikely_classes(inventory: Inventory, tree: _Tree, depths: dict[Folders, int]) -> None:
    """Report the first sign that folders of unknown names, which were taken for classes, are something else."""
    patients: dict[str, set[str | None]] = defaultdict(set)
    for path, depth in depths.items():
        patients[path[depth]] |= {scan.patient for scan in tree.scans[path]}
    unknown = [name for name in patients if not tree.is_known_class(name)]
    all_unknown = len(unknown) == len(patients)
    deeper = _deeper_class_level(tree) if all_unknown and len(unknown) == 1 else {}
    below = _likelier_classes_below(depths) if all_unknown else []
    if deeper:
        inventory.add_problem(
            f"Every scan lies below '{unknown[0]}', which counts as the only class. If the classes are the folders "
            "within it, give their depth as 'class_level' in the reading options.",
            **deeper,
        )
    elif below:
        inventory.add_problem(
            f"The folders {some(unknown)} count as classes, but hold folders such as {some(below, 3)}. If those are "
            f"the classes, give their depth as 'class_level'. {_CONFIRM}.",
            class_level=max(depths.values()) + 2,  # one deeper, and counted from 1
        )
    elif len(unknown) > _MANY_FOLDERS:
        inventory.add_problem(
            f"Each of {len(patients)} folders counts as a class. If they are patients or visits, add labels.csv."
        )
    elif len(unknown) > 2 and all(only(patients[name]) for name in unknown):
        inventory.add_problem(
            f"The folders {some(unknown)} count as classes, but each holds one patient. If each is a patient's "
            f"folder, add labels.csv. {_CONFIRM}."
        )


def _label_with_folder_names(inventory: Inventory, class_level: int | None, names: ClassNames) -> None:
    unlabelled = [scan for scan in inventory.scans if scan.label is None]
    for scan in unlabelled:
        duke = DUKE.search(scan.file)
        if duke:
            scan.label = duke["label"]
    tree = _Tree([scan for scan in unlabelled if scan.label is None], names)
    if class_level:
        depths = {path: class_level - 1 for path in tree.scans if len(path) >= class_level}
    else:
        depths = dict(tree.class_depths(list(tree.scans)))
        _report_search(inventory, tree)
        _report_unlikely_classes(inventory, tree, depths)
    for path, depth in depths.items():
        for scan in tree.scans[path]:
            scan.label = path[depth]
    for scan in unlabelled:
        scan.inherited = "volume" if scan.label and scan.volume else None


def label_from_folders(inventory: Inventory, reading: Reading) -> None:
    """Give each scan that has no label yet the name of its class folder, if it lies in one."""
    if all(scan.label for scan in inventory.scans):
        inventory.notes.append("Labels are the data set's own.")
    else:
        inventory.notes.append("Labels are the names of the class folders.")
    names = ClassNames((), reading)
    _label_with_folder_names(inventory, reading.class_level, names)
    loose = [scan.file for scan in inventory.scans if scan.label is None]
    if loose:
        inventory.add_problem(
            f"{counted(len(loose), 'scan')} had no class folder, and so no label: {some(distinct(loose))}. "
            "Only sage and concord-fast use such scans. To label them, use a folder for each class, or add labels.csv."
        )
    by_word = group_by(inventory.scans, lambda scan: scan.label)
    classes: dict[str, str | None] = {}
    for scan in inventory.scans:
        if scan.label is not None:
            if scan.label not in classes:
                classes[scan.label] = names.of_folder(scan.label, str(inventory.folder / scan.file))
            scan.label = classes[scan.label]
            if scan.label is None:
                scan.inherited = None
    apply_exclusions(inventory, names, (({word}, scans) for word, scans in by_word.items() if word))
    names.report(inventory)
    twins = two_spellings(inventory.class_counts())
    if twins:
        raise InputError(
            f"{inventory.folder} has the folders '{twins[0]}' and '{twins[1]}', two spellings of one class. Merge "
            "them, or map one under 'spellings' in the reading options."
        )
