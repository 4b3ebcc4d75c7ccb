"""Heidelberg's XML export, which says which of the pictures beside it are B-scans, and in what order."""

import re
from datetime import date
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from octfl.common.text import decoded
from octfl.data.readers.frame import DAMAGED, Metadata, Refused, eye_of, patient_id, short_digest
from octfl.data.readers.geometry import describes_circle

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
        return date(
            *(int(element.findtext(f"{name}/Date/{part}", "")) for part in ("Year", "Month", "Day"))
        ).isoformat()
    except (ValueError, OverflowError):
        return None


def listed_bscans(path: Path) -> list[tuple[str, Metadata]]:
    """List the name of each B-scan's picture. Only the base name counts, since the paths are another machine's."""
    listed = []
    for patient in _parse(path).iter("Patient"):
        number = patient_id(patient.findtext("ID"))
        who = patient_id(patient.findtext("PatientID")) or (number and f"heyex-{number.lstrip('0')}")
        visits = {
            series: _date(study, "StudyDate") for study in patient.iter("Study") for series in study.iter("Series")
        }
        for place, series in enumerate(patient.iter("Series"), 1):
            words = [(series.findtext(name) or "").strip() for name in ("ExaminedStructure", "Type")]
            for image in series.iterfind("Image"):
                if (image.findtext("ImageType/Type") or "").strip() == "OCT":
                    name = re.split(r"[\\/]", unquote(image.findtext("ImageData/ExamURL") or ""))[-1].strip()
                    metadata = Metadata(
                        patient=who,
                        eye=eye_of(image.findtext("Laterality") or series.findtext("Laterality")),
                        series=", ".join(filter(None, words)) or None,
                        series_id=(series.findtext("ID") or str(place)).strip(),
                        visit=visits.get(series),
                        born=short_digest(_date(patient, "Birthdate")),
                        circle=describes_circle(" ".join(words), single=False),
                    )
                    listed.append((name, metadata))
    return listed
