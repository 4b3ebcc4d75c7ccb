"""Finding pictures that an export puts beside its B-scans, and that can look like them: flow, masks and maps."""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from posixpath import commonpath, splitext

from octfl.common.text import counted, fold, some, words
from octfl.data.grouping import distinct
from octfl.data.labels.folders import could_be_class
from octfl.data.records import Inventory, Scan

_OTHER_CONTENT = {"octa", "flow", "decorrelation", "doppler", "enface", "projection", "slo", "fundus", "mask", "masks"}
_OTHER_STEMS = ("angio", "segmentation")
_STRUCTURE = {"oct", "bscan", "bscans", "structure", "structural"}
_MIN_SHARE_OF_TWINS = 0.9
_MAX_FOLDERS_COMPARED = 20


@lru_cache(maxsize=4096)
def _names_other_content(name: str) -> bool:
    found = words(name)
    joined = {first + second for first, second in pairwise(found)}  # as in OCT-A and en face
    return not _OTHER_CONTENT.isdisjoint([*found, *joined]) or any(word.startswith(_OTHER_STEMS) for word in found)


def _pattern_by_name(file: str, shared_levels: int) -> str | None:
    """Return a `skip_files` pattern for the innermost part of a path that names other content than structure."""
    parts = file.split("/")
    if _names_other_content(splitext(parts[-1])[0]):
        return file
    for level in reversed(range(shared_levels, len(parts) - 1)):
        if fold(parts[level]) in _STRUCTURE:
            return None
        if _names_other_content(parts[level]):
            return f"*/{parts[level]}/*" if level else f"{parts[0]}/*"
    return None


def _report_by_name(inventory: Inventory, files: list[str]) -> bool:
    shared = commonpath(files)
    shared_levels = shared.count("/") + 1 if shared else 0
    patterns = list(filter(None, (_pattern_by_name(file, shared_levels) for file in files)))
    if not 0 < len(patterns) < len(files):
        return False
    inventory.add_problem(
        f"By their names, {counted(len(patterns), 'file')} may show angiography, masks or the fundus, yet they count "
        f"as B-scans: {some(distinct(patterns))}. List them under 'skip_files' in the reading options, or rename them.",
        skip_files=distinct(patterns),
    )
    return True


def _report_twin_folders(inventory: Inventory, scans: list[Scan]) -> None:
    """Report a top folder that repeats another's file names, for the same patients, labels, eyes and visits."""
    contents = defaultdict(set)
    for scan in scans:
        top, _, rest = scan.file.partition("/")
        if rest and scan.patient and not scan.volume:
            contents[top].add((scan.patient, splitext(rest)[0], scan.label, scan.eye, scan.visit))
    cohorts = [top for top, found in contents.items() if len({patient for patient, *_ in found}) > 1][
        :_MAX_FOLDERS_COMPARED
    ]
    for top in filter(could_be_class, cohorts):
        for other in cohorts:
            if other != top and len(contents[top] & contents[other]) >= _MIN_SHARE_OF_TWINS * len(contents[top]):
                inventory.add_problem(
                    f"{top}/ repeats the patients and file names of {other}/, as angiography beside structure does, "
                    "and both count as B-scans. List one under 'skip_files' in the reading options. If both are "
                    "B-scans, give {volume} with 'path_pattern'."
                )
                return


def report_companions(inventory: Inventory) -> None:
    """Report the pictures whose paths suggest that they only accompany the B-scans. DICOM says what it is."""
    scans = [scan for scan in inventory.scans if not scan.uid]
    if scans and not _report_by_name(inventory, distinct(scan.file for scan in scans)):
        _report_twin_folders(inventory, scans)
