"""What a DICOM object says about each of its frames. An attribute that makes no sense counts as absent."""

from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
from pydicom import Dataset

from octfl.common.text import words
from octfl.data.readers.frame import Metadata, eye_of, patient_id, short_digest
from octfl.data.readers.geometry import describes_circle, is_closed

_CIRCLE_PATTERNS = {"128284", "128285"}  # CID 4272: one circle, and concentric circles
_DATES = ("StudyDate", "AcquisitionDateTime", "AcquisitionDate", "SeriesDate")
_DEPTHS = 0.5, 15  # millimetres; outside these, the spacing is a placeholder
_NONSENSE = TypeError, IndexError, ValueError


def _item(dataset: Dataset, sequence: str, index: int = 0) -> Dataset:
    items = dataset.get(sequence) or []
    return items[index] if index < len(items) else Dataset()


class _Attributes:
    def __init__(self, dataset: Dataset, index: int) -> None:
        self.dataset = dataset
        self.groups = (
            _item(dataset, "PerFrameFunctionalGroupsSequence", index),
            _item(dataset, "SharedFunctionalGroupsSequence"),
        )
        self.spacing = self.get("PixelMeasuresSequence", "PixelSpacing")
        self.coordinates = self.get("OphthalmicFrameLocationSequence", "ReferenceCoordinates")
        self.single = int(dataset.get("NumberOfFrames") or 1) == 1

    def get(self, group: str, name: str) -> Any:
        """Look up an attribute of the frame: in its own functional group, else the shared one, else the top level."""
        places = [*(groups[group][0] for groups in self.groups if groups.get(group)), self.dataset]
        return next((value for place in places if (value := place.get(name)) not in (None, "", [])), None)

    def series(self) -> str | None:
        regions = self.get("FrameAnatomySequence", "AnatomicRegionSequence") or []
        parts = [self.dataset.get("SeriesDescription"), *(region.get("CodeMeaning") for region in regions)]
        with suppress(*_NONSENSE):
            parts.append(f"pixels {1000 * self.spacing[0]:.0f} µm deep and {1000 * self.spacing[1]:.0f} µm wide")
        return ", ".join(str(part).strip() for part in parts if part) or None

    def eye(self) -> str | None:
        own = self.get("FrameAnatomySequence", "FrameLaterality")
        given = self.dataset.get("ImageLaterality"), own, self.dataset.get("Laterality")
        sides = {eye_of(side) for side in given if side}
        return sides.pop() if len(sides) == 1 else None

    def visit(self) -> str | None:
        for name in _DATES:
            with suppress(ValueError):
                return date.fromisoformat(str(self.dataset.get(name)).replace(".", "").replace("-", "")[:8]).isoformat()
        return None

    def line(self) -> list[list[float]] | None:
        with suppress(*_NONSENSE):
            if self.coordinates:
                points = np.array(self.coordinates, float).reshape(-1, 2)
                line = np.array([points.mean(axis=0), points[-1] - points[0]])
            else:
                along = self.get("PlaneOrientationSequence", "ImageOrientationPatient") or [0] * 3
                line = np.array([list(self.get("PlanePositionSequence", "ImagePositionPatient")), along[:3]], float)
            return line.tolist() if np.isfinite(line).all() else None
        return None

    def number(self) -> int | None:
        with suppress(*_NONSENSE):
            stacked = self.get("FrameContentSequence", "InStackPositionNumber")
            return int(self.dataset.get("InstanceNumber") if stacked is None and self.single else stacked)
        return None

    def depth(self, rows: int) -> float | None:
        with suppress(*_NONSENSE):
            return depth if _DEPTHS[0] <= (depth := round(rows * float(self.spacing[0]), 4)) <= _DEPTHS[1] else None
        return None

    def circle(self) -> bool:
        with suppress(*_NONSENSE):
            if self.coordinates and is_closed(np.array(self.coordinates, float).reshape(-1, 2)):
                return True
        if pattern := _item(self.dataset, "ScanPatternTypeCodeSequence").get("CodeValue"):
            return pattern in _CIRCLE_PATTERNS
        described = " ".join(str(self.dataset.get(name) or "") for name in ("SeriesDescription", "ProtocolName"))
        return describes_circle(described, single=self.single)


def frame_metadata(dataset: Dataset, index: int, rows: int) -> Metadata:
    """Read the metadata of the frame `index`, from 0, of which `rows` rows are left after any crop."""
    frame, sex = _Attributes(dataset, index), dataset.get("PatientSex")
    return Metadata(
        uid=str(dataset.get("SOPInstanceUID") or "") or None,
        patient=patient_id(dataset.get("PatientID")),
        eye=frame.eye(),
        series=frame.series(),
        series_id=str(dataset.get("SeriesInstanceUID") or "") or None,
        visit=frame.visit(),
        born=short_digest(dataset.get("PatientBirthDate")),
        sex=sex if sex in ("F", "M") else None,
        named=short_digest(words(str(dataset.get("PatientName") or "").partition("^")[0].lower())),
        circle=frame.circle(),
        line=frame.line(),
        number=frame.number(),
        depth=frame.depth(rows),
    )
