"""Heidelberg's XML export, which says which of the pictures beside it are B-scans, and in what order."""

import re
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from octfl.common.text import decoded
from octfl.data.readers.findings import DAMAGED, Refused
from octfl.data.readers.frame import Metadata
from octfl.data.readers.geometry import describes_circle
from octfl.data.readers.identifiers import eye_of, patient_id, short_digest

HEIDELBERG = "Heidelberg Engineering"
MAX_BYTES = 128 * 2**20


def _parse(path: Path) -> ElementTree.Element:
    if path.stat().st_size > MAX_BYTES:
        raise Refused(f"it is past the limit of {MAX_BYTES >> 20} MiB; export one file for each visit")
    text, _ = decoded(path.read_bytes(), "latin-1")
    if "<!ENTITY" in text:
        raise Refused("it defines XML entities, as no Heidelberg export does; export it again")
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError:
        raise Refused(DAMAGED) from None


def _date(element: ElementTree.Element, name: str) -> str | None:
    try:
        year, month, day = (int(element.findtext(f"{name}/Date/{part}", "")) for part in ("Year", "Month", "Day"))
        return date(year, month, day).isoformat()
    except (ValueError, OverflowError):
        return None


def _text(element: ElementTree.Element, name: str) -> str:
    return (element.findtext(name) or "").strip()


def _patient_id(patient: ElementTree.Element) -> str | None:
    """Choose the patient's id: the one that the clinic typed, or else the number in the scanner's database."""
    number = patient_id(patient.findtext("ID"))
    return patient_id(patient.findtext("PatientID")) or (number and f"heyex-{number.lstrip('0')}")


def _bscans_of_patient(patient: ElementTree.Element) -> Iterator[tuple[str, Metadata]]:
    visits = {series: _date(study, "StudyDate") for study in patient.iter("Study") for series in study.iter("Series")}
    for position, series in enumerate(patient.iter("Series"), 1):
        words = [_text(series, "ExaminedStructure"), _text(series, "Type")]
        metadata = Metadata(
            patient=_patient_id(patient),
            series=", ".join(filter(None, words)) or None,
            series_id=(series.findtext("ID") or str(position)).strip(),
            visit=visits.get(series),
            birth_digest=short_digest(_date(patient, "Birthdate")),
            circle=describes_circle(" ".join(words), single=False),
            device=HEIDELBERG,
        )
        for image in series.iterfind("Image"):
            if _text(image, "ImageType/Type") == "OCT":
                url = unquote(_text(image, "ImageData/ExamURL"))
                name = re.split(r"[\\/]", url)[-1].strip()
                eye = eye_of(image.findtext("Laterality") or series.findtext("Laterality"))
                yield name, metadata._replace(eye=eye)


def listed_bscans(path: Path) -> list[tuple[str, Metadata]]:
    """List the name of each B-scan's picture. Only the base name counts, since the paths are another machine's."""
    return [bscan for patient in _parse(path).iter("Patient") for bscan in _bscans_of_patient(patient)]
