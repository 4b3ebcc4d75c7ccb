"""What a DICOM object says about each of its frames. An attribute that makes no sense counts as absent."""

from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
from pydicom import Dataset

from octfl.common.text import words
from octfl.data.grouping import only
from octfl.data.readers.frame import Metadata, plausible_spacing
from octfl.data.readers.geometry import describes_circle, is_closed
from octfl.data.readers.identifiers import eye_of, patient_id, short_digest, with_issuer

# The scan patterns of CID 4272.
_CIRCLE_PATTERNS = {"128284", "128285", "128286", "128287"}  # circle, concentric circle, circle-raster, circle-radial
_STRAIGHT_PATTERNS = {"128279", "128280", "128281", "128282", "128283", "128288"}
_DATES = ("StudyDate", "AcquisitionDateTime", "AcquisitionDate", "SeriesDate")
_MIN_DEPTH, _MAX_DEPTH = 0.5, 15  # millimetres; outside these, the spacing is a placeholder
_MALFORMED = TypeError, IndexError, ValueError


def _item(dataset: Dataset, sequence: str, index: int = 0) -> Dataset:
    items = dataset.get(sequence) or []
    return items[index] if index < len(items) else Dataset()


class _FrameAttributes:
    """The attributes of one frame of a DICOM object."""

    def __init__(self, dataset: Dataset, index: int) -> None:
        self.dataset = dataset
        self.index = index
        self.functional_groups = (
            _item(dataset, "PerFrameFunctionalGroupsSequence", index),
            _item(dataset, "SharedFunctionalGroupsSequence"),
        )
        self.spacing = self.get("PixelMeasuresSequence", "PixelSpacing")
        self.coordinates = self.get("OphthalmicFrameLocationSequence", "ReferenceCoordinates")
        self.is_single_frame = int(dataset.get("NumberOfFrames") or 1) == 1

    def get(self, group: str, name: str) -> Any:
        """Look up an attribute of the frame: in its own functional group, else the shared one, else the top level."""
        places = [groups[group][0] for groups in self.functional_groups if groups.get(group)]
        for place in [*places, self.dataset]:
            value = place.get(name)
            if value not in (None, "", []):
                return value
        return None

    def series(self) -> str | None:
        """Describe the series by its description, anatomy and pixel spacing."""
        regions = self.get("FrameAnatomySequence", "AnatomicRegionSequence") or []
        parts = [self.dataset.get("SeriesDescription"), *(region.get("CodeMeaning") for region in regions)]
        with suppress(*_MALFORMED):
            parts.append(f"pixels {1000 * self.spacing[0]:.0f} µm deep and {1000 * self.spacing[1]:.0f} µm wide")
        return ", ".join(str(part).strip() for part in parts if part) or None

    def eye(self) -> str | None:
        """Return the eye, unless the three laterality attributes disagree."""
        lateralities = [
            self.dataset.get("ImageLaterality"),
            self.get("FrameAnatomySequence", "FrameLaterality"),
            self.dataset.get("Laterality"),
        ]
        return only({eye_of(side) for side in lateralities if side})

    def visit(self) -> str | None:
        """Return the first valid date among `_DATES`."""
        for name in _DATES:
            digits = str(self.dataset.get(name)).replace(".", "").replace("-", "")
            with suppress(ValueError):
                return date.fromisoformat(digits[:8]).isoformat()
        return None

    def line(self) -> list[list[float]] | None:
        """Return a point of the frame and its direction, on the localizer or else in the patient's coordinates."""
        with suppress(*_MALFORMED):
            if self.coordinates:
                points = np.array(self.coordinates, float).reshape(-1, 2)
                line = np.array([points.mean(axis=0), points[-1] - points[0]])
            else:
                position = self.get("PlanePositionSequence", "ImagePositionPatient")
                orientation = self.get("PlaneOrientationSequence", "ImageOrientationPatient") or [0, 0, 0]
                line = np.array([list(position), orientation[:3]], float)
            return line.tolist() if np.isfinite(line).all() else None
        return None

    def number(self) -> int | None:
        """Return the frame's position in its stack or concatenation, or the instance number of a single frame."""
        with suppress(*_MALFORMED):
            number = self.get("FrameContentSequence", "InStackPositionNumber")
            if number is None and "ConcatenationFrameOffsetNumber" in self.dataset:
                number = self.dataset.ConcatenationFrameOffsetNumber + self.index + 1
            if number is None and self.is_single_frame:
                number = self.dataset.get("InstanceNumber")
            return int(number)
        return None

    def depth(self, rows: int) -> float | None:
        """Return the height of that many rows in millimetres."""
        with suppress(*_MALFORMED):
            depth = round(rows * float(self.spacing[0]), 4)
            if _MIN_DEPTH <= depth <= _MAX_DEPTH:
                return depth
        return None

    def pixel_size(self) -> list[float] | None:
        """Return the height and the width of a pixel in millimetres."""
        with suppress(*_MALFORMED):
            return plausible_spacing(float(self.spacing[0]), float(self.spacing[1]))
        return None

    def device(self) -> str | None:
        """Name the scanner's maker and model."""
        parts = [str(self.dataset.get(name) or "").strip() for name in ("Manufacturer", "ManufacturerModelName")]
        return " ".join(filter(None, parts)) or None

    def is_circle(self) -> bool:
        """Tell a circle scan by its path, or else its scan pattern, or else its description."""
        with suppress(*_MALFORMED):
            if self.coordinates and is_closed(np.array(self.coordinates, float).reshape(-1, 2)):
                return True
        pattern = _item(self.dataset, "ScanPatternTypeCodeSequence")
        code = str(pattern.get("CodeValue")).strip()
        if code in _CIRCLE_PATTERNS | _STRAIGHT_PATTERNS:
            return code in _CIRCLE_PATTERNS
        texts = [pattern.get("CodeMeaning"), self.dataset.get("SeriesDescription"), self.dataset.get("ProtocolName")]
        return describes_circle(" ".join(str(text or "") for text in texts), single=self.is_single_frame)

    def is_en_face(self) -> bool:
        """Tell whether the frame lies across the beam."""
        orientation = self.get("OphthalmicFrameLocationSequence", "OphthalmicImageOrientation")
        return str(orientation).strip().upper() == "TRANSVERSE"


def _count(dataset: Dataset, name: str) -> int | None:
    value = dataset.get(name)
    return value if isinstance(value, int) else None


def _issuer(dataset: Dataset) -> str | None:
    """Name the authority that gave out the patient's id."""
    qualifiers = _item(dataset, "IssuerOfPatientIDQualifiersSequence")
    issuer = dataset.get("IssuerOfPatientID") or qualifiers.get("UniversalEntityID") or ""
    return str(issuer).strip().upper() or None


def patient_ids(dataset: Dataset) -> list[str]:
    """List the ids that an inventory can give the object's patient: without its issuer, and with it."""
    patient = patient_id(dataset.get("PatientID"))
    return [patient, with_issuer(patient, _issuer(dataset))] if patient else []


def frame_metadata(dataset: Dataset, index: int, rows: int) -> Metadata:
    """Read the metadata of the frame `index`, from 0, of which `rows` rows are left after any crop."""
    frame = _FrameAttributes(dataset, index)
    sex = dataset.get("PatientSex")
    surname = str(dataset.get("PatientName") or "").partition("^")[0]
    return Metadata(
        uid=str(dataset.get("SOPInstanceUID") or "") or None,
        patient=patient_id(dataset.get("PatientID")),
        eye=frame.eye(),
        series=frame.series(),
        series_id=str(dataset.get("SeriesInstanceUID") or "") or None,
        visit=frame.visit(),
        birth_digest=short_digest(dataset.get("PatientBirthDate")),
        sex=sex if sex in ("F", "M") else None,
        surname_digest=short_digest(words(surname.lower())),
        circle=frame.is_circle(),
        line=frame.line(),
        number=frame.number(),
        depth=frame.depth(rows),
        device=frame.device(),
        spacing=frame.pixel_size(),
        en_face=frame.is_en_face(),
        concatenation=str(dataset.get("ConcatenationUID") or "") or None,
        issuer=_issuer(dataset),
        frames_before=_count(dataset, "ConcatenationFrameOffsetNumber"),
        parts=_count(dataset, "InConcatenationTotalNumber"),
    )
