"""Reading a scan's subset, patient, eye, visit and volume from its path, in a site's tree or a public set's."""

import re
import unicodedata

from octfl.common.text import counted, some
from octfl.data.grouping import first, group_by, only
from octfl.data.labels.dates import dates_in
from octfl.data.labels.patterns import PathPattern, Span
from octfl.data.labels.vocabulary import subset_of
from octfl.data.readers.identifiers import eye_of, patient_id
from octfl.data.records import Inventory, Scan

DUKE = re.compile(r"(?:^|/)(?P<patient>(?P<label>AMD|DME|NORMAL)[0-9]+)/TIFFs/8bitTIFFs/")
_EYE_IN_PATH = re.compile(r"(?<![A-Za-z])O[DS](?![A-Za-z])|(?<![^/])(?i:(?:right|left)(?:[ _-]?eye)?)(?=/)")
_POSSIBLE_EYE_IN_PATH = re.compile(
    r"(?<![A-Za-z])(?i:o[ds]|right|left|rechts|links)(?![A-Za-z])|(?<![A-Za-z])[RL]E?(?![A-Za-z0-9])"
)


def _visit_in(text: str, patient: str | None = None) -> str | None:
    """Find the one date in a text. A patient's id that looks like a date is none."""
    return only({day for found, day in dates_in(text) if found[0] != patient})


def _apply_spans(scan: Scan, path: str, spans: list[Span]) -> None:
    texts = {span.name: path[span.start : span.end] for span in spans}
    patient = "-".join(path[span.start : span.end] for span in spans if span.name == "patient")
    scan.patient = patient_id(patient) or scan.patient
    scan.eye = eye_of(texts.get("eye")) or scan.eye
    scan.visit = _visit_in(texts.get("visit", "")) or scan.visit
    scan.volume = first(path[: span.end] for span in spans if span.name == "volume") or scan.volume


def apply_pattern(inventory: Inventory, pattern: str) -> None:
    """Take what `pattern` names from the paths, and report the files that neither fit nor name a patient."""
    compiled = PathPattern(pattern)
    unfit = []
    for file, scans in group_by(inventory.scans, lambda scan: scan.file).items():
        path = unicodedata.normalize("NFC", file)
        spans = compiled.fit(path)
        if spans is not None:
            for scan in scans:
                _apply_spans(scan, path, spans)
        elif not all(scan.patient for scan in scans):
            unfit.append(file)
    if unfit:
        inventory.add_problem(
            f"'path_pattern' does not fit {counted(len(unfit), 'file')}: {some(unfit)}. It must match the whole path."
        )


def _eyes_in_paths(scans: list[Scan], spelling: re.Pattern[str]) -> list[tuple[Scan, str]]:
    """Find the eye of each scan that has none, is no DICOM, and has exactly one in its path."""
    found = []
    for scan in scans:
        if not scan.eye and not scan.uid:
            eye = only({eye_of(word) for word in spelling.findall(scan.file)})
            if eye:
                found.append((scan, eye))
    return found


def _note_guesses(inventory: Inventory, attribute: str, guessed: list[Scan]) -> None:
    if guessed:
        example = f"{getattr(guessed[0], attribute)} from {guessed[0].file}"
        scans = counted(len(guessed), "scan")
        inventory.notes.append(f"The {attribute} of {scans} is guessed from the path, as {example}.")


def _guess_eyes(inventory: Inventory) -> None:
    """Take `OD`, `OS` and `right/` from the paths. Other words, such as `L`, count only if both eyes occur in them."""
    guessed = []
    for spelling, eyes_needed in ((_EYE_IN_PATH, 1), (_POSSIBLE_EYE_IN_PATH, 2)):
        found = _eyes_in_paths(inventory.scans, spelling)
        if len({eye for _, eye in found}) >= eyes_needed:
            for scan, eye in found:
                scan.eye = eye
                guessed.append(scan)
    _note_guesses(inventory, "eye", guessed)


def _guess_visits(inventory: Inventory) -> None:
    undated = [scan for scan in inventory.scans if not scan.visit]
    for scan in undated:
        scan.visit = _visit_in(scan.file, scan.patient)
    _note_guesses(inventory, "visit", [scan for scan in undated if scan.visit])


def apply_conventions(inventory: Inventory) -> None:
    """Fill in what is still unknown from names that are in common use."""
    for scan in inventory.scans:
        duke = DUKE.search(scan.file)
        if duke:
            scan.patient = scan.patient or duke["patient"]
            scan.volume = scan.volume or scan.file[: duke.end("patient")]
        scan.subset = scan.subset or first(map(subset_of, scan.folder.split("/")))
    _guess_eyes(inventory)
    _guess_visits(inventory)
