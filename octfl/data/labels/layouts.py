"""Reading a scan's class, subset, patient, eye and volume from its path, in a site's tree or a public set's."""

import re
import unicodedata
from collections.abc import Sequence

from octfl.data.readers.frame import eye_of, patient_id
from octfl.data.records import Scan

_SUBSETS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_DUKE = re.compile(r"(?:^|/)((AMD|DME|NORMAL)[0-9]+)/TIFFs/8bitTIFFs/")
_PATIENT_IN_NAME = re.compile(r".+-([^-]+)-[0-9]+\.\w+")
_DATE_IN_NAME = re.compile(r"(?<![0-9])(19|20)[0-9]{2}-[01][0-9]-[0-3][0-9]\.\w+$")
_EYE_IN_PATH = re.compile(r"(?<![A-Za-z])O[DS](?![A-Za-z])")
_PLACEHOLDERS = ("patient", "eye", "volume")


def subset_of(name: str | None) -> str | None:
    """Return `train`, `val` or `test` for any usual name of one."""
    return _SUBSETS.get((name or "").strip().lower())


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a `path_pattern` such as `{patient}/{eye}/*`, which must fit a whole path. Only `**` spans folders."""
    parts = re.split(r"(\{.*?\}|\*\*/?|\*)", pattern.replace("\\", "/"))
    names = [part[1:-1] for part in parts[1::2] if part.startswith("{")]
    if not names or len(set(names)) < len(names) or not set(names) <= set(_PLACEHOLDERS):
        raise ValueError("it must hold {patient}, {eye} or {volume}, each at most once, as in '{patient}/{eye}/*'")
    wild = {"*": "[^/]*", "**": ".*", "**/": "(?:.*/)?"} | {f"{{{name}}}": f"(?P<{name}>[^/]+?)" for name in names}
    return re.compile("".join(wild.get(part) or re.escape(part) for part in parts), re.IGNORECASE)


def apply_pattern(scans: Sequence[Scan], pattern: str) -> list[str]:
    """Take patients, eyes and volumes from the paths, and return the files that neither fit nor name a patient."""
    compiled, unfit = compile_pattern(pattern), []
    for scan in scans:
        if match := compiled.fullmatch(unicodedata.normalize("NFC", scan.file)):
            found = match.groupdict()
            scan.patient = patient_id(found.get("patient")) or scan.patient
            scan.eye = eye_of(found.get("eye")) or scan.eye
            if "volume" in found:
                scan.volume = match.string[: match.end("volume")]
        elif not scan.patient:
            unfit.append(scan.file)
    return list(dict.fromkeys(unfit))


def apply_conventions(scans: Sequence[Scan]) -> None:
    """Fill in what is still unknown from names that are in common use."""
    for scan in scans:
        *folders, name = scan.file.split("/")
        if duke := _DUKE.search(scan.file):
            scan.patient, scan.volume = scan.patient or duke[1], scan.volume or scan.file[: duke.end(1)]
        if not scan.patient and (match := _PATIENT_IN_NAME.fullmatch(name)) and not _DATE_IN_NAME.search(name):
            scan.patient = match[1]
        if not scan.eye and not scan.uid and len(eyes := set(_EYE_IN_PATH.findall(scan.file))) == 1:
            scan.eye = eye_of(eyes.pop())
        scan.subset = scan.subset or next(filter(None, map(subset_of, folders)), None)


def _class_depths(folders: set[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """Count the folders above the class: those that a download is wrapped in, and `train` or `test`."""
    tops = {parts[0] for parts in folders}
    if all(map(subset_of, tops)) or tops == {"OCTDL"}:
        return dict.fromkeys(folders, 1)
    wrapped = {parts: len(parts) - 1 for parts in folders if len(parts) > 2 and subset_of(parts[-2])}
    if len(wrapped) == len(folders) and len({parts[-3].strip().lower() for parts in wrapped}) == 1:
        return wrapped
    return {}


def apply_class_folders(scans: Sequence[Scan]) -> None:
    """Give each scan that has no label yet the name of its class folder, if it lies in one."""
    paths = [tuple(scan.file.split("/")[:-1]) for scan in scans]
    depths = _class_depths(set(paths) - {()})
    for scan, folders in zip(scans, paths, strict=True):
        if scan.label is None:
            if duke := _DUKE.search(scan.file):
                scan.label = duke[2]
            elif below := folders[depths.get(folders, 0) :]:
                scan.label = unicodedata.normalize("NFC", below[0]).strip()
            scan.inherited = "volume" if scan.label and scan.volume else None
