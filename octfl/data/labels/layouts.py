"""Reading a scan's subset, patient, eye, visit and volume from its path, in a site's tree or a public set's."""

import re
import unicodedata
from collections.abc import Sequence

from octfl.common.text import counted
from octfl.data.labels.dates import dates_in
from octfl.data.labels.patterns import PathPattern
from octfl.data.labels.vocabulary import subset_of
from octfl.data.readers.frame import eye_of, patient_id
from octfl.data.records import Inventory, Scan

DUKE = re.compile(r"(?:^|/)((AMD|DME|NORMAL)[0-9]+)/TIFFs/8bitTIFFs/")
_EYE_IN_PATH = re.compile(r"(?<![A-Za-z])O[DS](?![A-Za-z])|(?<![^/])(?i:(?:right|left)(?:[ _-]?eye)?)(?=/)")
_EYE_SPELLED_OTHERWISE = re.compile(
    r"(?<![A-Za-z])(?i:o[ds]|right|left|rechts|links)(?![A-Za-z])|(?<![A-Za-z])[RL]E?(?![A-Za-z0-9])"
)


def _visit_in(text: str, but: str | None = None) -> str | None:
    days = {day for found, day in dates_in(text) if found[0] != but}
    return days.pop() if len(days) == 1 else None


def apply_pattern(scans: Sequence[Scan], pattern: str) -> list[str]:
    """Take what `pattern` names from the paths, and return the files that neither fit nor name a patient."""
    compiled, unfit = PathPattern(pattern), []
    fits = {file: compiled.fit(unicodedata.normalize("NFC", file)) for file in {scan.file for scan in scans}}
    for scan in scans:
        if (spans := fits[scan.file]) is not None:
            path = unicodedata.normalize("NFC", scan.file)
            found = {name: path[start:end] for name, start, end in spans}
            patient = "-".join(path[start:end] for name, start, end in spans if name == "patient")
            scan.patient = patient_id(patient) or scan.patient
            scan.eye = eye_of(found.get("eye")) or scan.eye
            scan.visit = _visit_in(found.get("visit", "")) or scan.visit
            scan.volume = next((path[:end] for name, _, end in spans if name == "volume"), scan.volume)
        elif not scan.patient:
            unfit.append(scan.file)
    return list(dict.fromkeys(unfit))


def _eyes_in_paths(scans: list[Scan], spelling: re.Pattern[str]) -> list[tuple[Scan, str | None]]:
    found = ((scan, set(map(eye_of, spelling.findall(scan.file)))) for scan in scans if not scan.eye and not scan.uid)
    return [(scan, eyes.pop()) for scan, eyes in found if len(eyes) == 1]


def _note(inventory: Inventory, what: str, guessed: list[Scan]) -> None:
    if guessed:
        example = f"{getattr(guessed[0], what)} from {guessed[0].file}"
        inventory.notes.append(f"The {what} of {counted(len(guessed), 'scan')} is guessed from the path, as {example}.")


def _guess_eyes(inventory: Inventory) -> None:
    """Take `OD`, `OS` and `right/` from the paths. Other words, such as `L`, count only if both eyes occur in them."""
    guessed = []
    for spelling in (_EYE_IN_PATH, _EYE_SPELLED_OTHERWISE):
        found = _eyes_in_paths(inventory.scans, spelling)
        if spelling is _EYE_IN_PATH or len({eye for _, eye in found}) > 1:
            for scan, eye in found:
                scan.eye = eye
                guessed.append(scan)
    _note(inventory, "eye", guessed)


def _guess_visits(inventory: Inventory) -> None:
    guessed = []
    for scan in inventory.scans:
        if not scan.visit and (visit := _visit_in(scan.file, but=scan.patient)):
            scan.visit = visit
            guessed.append(scan)
    _note(inventory, "visit", guessed)


def apply_conventions(inventory: Inventory) -> None:
    """Fill in what is still unknown from names that are in common use."""
    for scan in inventory.scans:
        if duke := DUKE.search(scan.file):
            scan.patient, scan.volume = scan.patient or duke[1], scan.volume or scan.file[: duke.end(1)]
        scan.subset = scan.subset or next(filter(None, map(subset_of, scan.file.split("/")[:-1])), None)
    _guess_eyes(inventory)
    _guess_visits(inventory)
